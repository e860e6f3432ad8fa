"""Agent frameworks call a tool, and give a typed answer from its result."""

import os
import subprocess

from dev.results import Check, say
from dev.servers import worker

_TASK = '''
import os
from pydantic import BaseModel

MODEL, QUESTION, calls = os.environ["MODEL"], "What is the temperature in Oslo right now?", []

class Report(BaseModel):
    city: str
    celsius: int

def get_temperature(city: str) -> str:
    """The temperature in a city right now."""
    calls.append(city)
    return "It is -17 degrees Celsius."
'''
_VERDICT = """
print(calls, repr(report))
raise SystemExit(not (calls and report.celsius == -17))
"""
_PROGRAMS = {
    "LangChain": """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
agent = create_agent(ChatOpenAI(model=MODEL), tools=[get_temperature], response_format=Report)
report = agent.invoke({"messages": [QUESTION]})["structured_response"]
""",
    "The OpenAI Agents SDK": """
from agents import Agent, Runner, function_tool
agent = Agent(name="Forecaster", model=MODEL, tools=[function_tool(get_temperature)], output_type=Report)
report = Runner.run_sync(agent, QUESTION).final_output
""",
    "pydantic-ai": """
from pydantic_ai import Agent
report = Agent(f"openai:{MODEL}", tools=[get_temperature], output_type=Report).run_sync(QUESTION).output
""",
}


def check_frameworks(python: str, model: str) -> list[Check]:
    checks = []
    # The Agents SDK would take the part of a hub id before its slash for a provider.
    with worker(model, SERVED_MODEL_NAME="local") as server:
        env = {"MODEL": "local", "OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "unused"}
        env |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true", "NO_PROXY": "127.0.0.1"}
        for name, program in _PROGRAMS.items():
            say(f"Running {name}")
            command = [python, "-c", _TASK + program + _VERDICT]
            done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
            say(done.stderr[-2000:] if done.returncode else done.stdout)
            measured = done.stdout.strip() or "an error"
            checks.append(Check(name, measured, "a call, then -17", done.returncode == 0))
    return checks
