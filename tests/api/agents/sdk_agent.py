"""An agent on openai-agents. It has no compaction of its own, so at an overflow it asks for a summary."""

import asyncio
import sys
from pathlib import Path

import openai
from agents import Agent, ModelSettings, Runner, ToolSearchTool, function_tool, set_tracing_disabled
from agents.mcp import MCPServerStdio


@function_tool(defer_loading=True)
def berth_depth(port: str) -> str:
    """The depth of a port's berth."""
    return f"The berth at {port} is 9 metres deep."


async def main(task):
    set_tracing_disabled(True)
    command = {"command": sys.executable, "args": [str(Path(__file__).with_name("harbour.py"))]}
    async with MCPServerStdio(command, client_session_timeout_seconds=60) as harbour:
        agent = Agent(
            "pilot",
            model="m",
            tools=[berth_depth, ToolSearchTool()],
            mcp_servers=[harbour],
            model_settings=ModelSettings(store=True),
        )
        first = await Runner.run(agent, task, max_turns=50, auto_previous_response_id=True)
        try:
            await Runner.run(agent, "Go on.", max_turns=50, previous_response_id=first.last_response_id)
        except openai.BadRequestError as error:
            if error.code != "context_length_exceeded":
                raise
            summary = await Runner.run(agent, "Write a summary.", previous_response_id=first.last_response_id)
            print((await Runner.run(agent, summary.final_output)).final_output)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
