"""Check that real agents, on their default settings, complete a tool round trip against the worker.

coding: Codex, Claude Code and opencode, against a scripted model. BIN is the `node_modules/.bin` of
`npm install @openai/codex @anthropic-ai/claude-code opencode-ai`.

frameworks: three Python frameworks, against a real model. PYTHON is the interpreter of an environment that
has `langchain`, `langchain-openai`, `openai-agents` and `pydantic-ai-slim[openai]`.
"""

import argparse
import sys
from pathlib import Path

from dev.checks.agents.coding import check_coding_agent
from dev.checks.agents.frameworks import check_frameworks
from dev.checks.agents.programs import AGENTS
from dev.results import conclude


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    kinds = parser.add_subparsers(dest="kind", required=True)
    coding = kinds.add_parser("coding")
    coding.add_argument("bin", metavar="BIN", type=Path)
    coding.add_argument("--only", nargs="+", choices=AGENTS, default=list(AGENTS))
    coding.add_argument("--chat-template", type=Path, help="a Jinja file, in place of SmolLM2's template")
    frameworks = kinds.add_parser("frameworks")
    frameworks.add_argument("python", metavar="PYTHON")
    frameworks.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    options = parser.parse_args()

    if options.kind == "frameworks":
        sys.exit(conclude(check_frameworks(options.python, options.model)))
    checks = []
    for name in options.only:
        checks += check_coding_agent(name, options.bin.absolute(), options.chat_template)
    sys.exit(conclude(checks))


if __name__ == "__main__":
    main()
