"""An MCP server on stdio, whose tools give a short text, an image and a long text."""

import json
import sys

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
TOOLS = {
    "tide_table": lambda port: {"type": "text", "text": f"High water at {port} is at 06:42."},
    "chart": lambda port: {"type": "image", "mimeType": "image/png", "data": PIXEL},
    "read_log": lambda port: {"type": "text", "text": f"A ship has called at {port}.\n" * 250},
}


def answer(method, params):
    if method == "initialize":
        info = {"name": "harbour", "version": "1"}
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": info,
        }
    if method == "tools/list":
        schema = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
        common = {"inputSchema": schema, "annotations": {"readOnlyHint": True}}
        return {
            "tools": [{"name": name, "description": f"The harbour's {name}.", **common} for name in TOOLS]
        }
    if method == "tools/call":
        return {"content": [TOOLS[params["name"]](**params["arguments"])]}
    return None


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            result = answer(request["method"], request.get("params"))
            outcome = (
                {"result": result} if result else {"error": {"code": -32601, "message": "No such method."}}
            )
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)
