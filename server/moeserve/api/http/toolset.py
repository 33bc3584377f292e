"""A request's tools: those that it declares, and those that its history loads or removes."""

from collections.abc import Iterable

from msgspec.structs import replace

from moeserve.frontend.chat.conversation import Tool


class ToolSet:
    def __init__(self, declared: Iterable[Tool]) -> None:
        self.tools = list(declared)
        self._places = {tool.name: place for place, tool in enumerate(self.tools)}
        self._described = {tool.name for tool in self.tools if not tool.deferred}
        self._removed: set[str] = set()

    def load(self, name: str) -> tuple[Tool, ...]:
        """The tool, if the model has yet to be told of it."""
        self._removed.discard(name)
        if name in self._described or name not in self._places:
            return ()
        self._described.add(name)
        return (self.tools[self._places[name]],)

    def define(self, tool: Tool) -> tuple[Tool, ...]:
        """Load a tool that the history itself defines. The last definition of a name holds."""
        place = self._places.setdefault(tool.name, len(self.tools))
        if place == len(self.tools):
            self.tools.append(replace(tool, deferred=True))
        elif (tool := replace(tool, deferred=self.tools[place].deferred)) != self.tools[place]:
            self.tools[place] = tool
            if tool.deferred:
                self._described.discard(tool.name)
        return self.load(tool.name)

    def remove(self, name: str) -> None:
        """It stays in the prompt, whose prefix is cached, but can no longer be called."""
        self._removed.add(name)

    @property
    def allowed(self) -> frozenset[str] | None:
        return frozenset(self._places.keys() - self._removed) if self._removed else None
