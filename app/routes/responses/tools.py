"""The Responses API's kinds of tool, each offered to the model as a plain function."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import from_json

from app.routes.fields import Json
from app.routes.left_out import forced_hosted_tool, leave_out
from app.routes.responses.schemas import ClientTool, ResponseTool, ResponseToolChoice, ToolReference
from app.routes.transcript import function_choice, function_tool

TOOL_SEARCH = "tool_search"  # its type, and its name for the model
_DEFAULT_NAMESPACE = "functions"
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class ToolIdentity:
    """A tool as the client knows it."""

    type: str  # function, custom or tool_search
    name: str
    namespace: str | None


class ToolCatalog:
    """A request's tools, by the names that the model sees. A tool keeps its name when more are added."""

    def __init__(self) -> None:
        self.functions: list[Json] = []
        self._identities: dict[str, ToolIdentity] = {}
        self._names: dict[tuple[str, str], str] = {}  # by namespace and name
        self._hosted_types: list[str] = []

    def add(self, tools: Sequence[ResponseTool], *, is_late: bool = False) -> list[str]:
        """Return their names. Tools that come late in a conversation are deferred, to be defined there."""
        can_search = any(tool.is_client_search for tool in tools)
        names = []
        for tool in tools:
            namespace = tool.name if tool.type == "namespace" else None
            about_namespace = tool.description  # said once, with its first member
            for member in tool.tools if tool.type == "namespace" else [tool]:
                if member.is_hosted:
                    leave_out("tool", member.type)
                    self._hosted_types.append(member.type)
                    continue
                description = _description(member, namespace, about_namespace)
                about_namespace = None
                is_deferred = is_late or (member.defer_loading and can_search)
                names.append(self._add(member, namespace, description, is_deferred))
        return names

    def name_of(self, namespace: str | None, name: str) -> str:
        """The name that the model knows a tool by."""
        return self._names.get((namespace or _DEFAULT_NAMESPACE, name), name)

    def identity_of(self, name: str) -> ToolIdentity:
        return self._identities[name]

    def choice(self, choice: str | ResponseToolChoice) -> str | Json:
        """`tool_choice` in the library's shape."""
        if isinstance(choice, str):
            if choice == "required" and self._hosted_types and not self.functions:
                raise forced_hosted_tool(self._hosted_types[0])
            return choice
        if choice.type != "allowed_tools":
            if choice.is_hosted:
                raise forced_hosted_tool(choice.type)
            return self._chosen(choice)
        allowed = [self._chosen(tool) for tool in choice.tools if not tool.is_hosted]
        if choice.mode == "required" and choice.tools and not allowed:
            raise forced_hosted_tool(choice.tools[0].type)
        return {"allowed_tools": {"mode": choice.mode, "tools": allowed}}

    def _chosen(self, tool: ToolReference) -> Json:
        return function_choice(self.name_of(tool.namespace, tool.name))

    def _add(
        self, tool: ClientTool, namespace: str | None, description: str | None, is_deferred: bool
    ) -> str:
        own_name = TOOL_SEARCH if tool.is_client_search else tool.name
        key = (namespace or _DEFAULT_NAMESPACE, own_name)
        if key in self._names:
            return self._names[key]
        # The namespace is in the name only where it must be, since a client's prompts use the bare name.
        name = "__".join(key) if own_name in self._identities else own_name
        self._names[key] = name
        self._identities[name] = ToolIdentity(tool.type, own_name, namespace)
        parameters = _ONE_STRING if tool.type == "custom" else tool.parameters
        options = {"strict": tool.strict, "defer_loading": is_deferred}
        self.functions.append(function_tool(name, description, parameters, **options))
        return name


def _description(tool: ClientTool, namespace: str | None, about_namespace: str | None) -> str | None:
    """The tool's own, with what a plain function has no other place for."""
    paragraphs = [tool.description]
    if namespace and namespace != _DEFAULT_NAMESPACE:
        paragraphs.append(f"Part of {namespace}. {about_namespace or ''}".rstrip())
    if tool.format and tool.format.definition:
        paragraphs.append(
            f"The input must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
        )
    return "\n".join(filter(None, paragraphs)) or None


def custom_arguments(text: str) -> Json:
    """A custom tool's input, as its function's arguments."""
    return {"input": text}


def custom_input(arguments: str) -> str:
    """The one string in a call's arguments, under whatever key the model put it."""
    try:
        decoded = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    values = [decoded.get("input"), *decoded.values()] if isinstance(decoded, dict) else []
    return next((value for value in values if isinstance(value, str)), arguments)
