"""Runs each argument as a cell of the Jupyter kernel gpuslice, and prints what it shows."""

import json
import sys

from jupyter_client.manager import start_new_kernel


def run(client, cell):
    shown = []

    def show(message):
        content = message["content"]
        shown.extend(
            content.get(
                "traceback", [content.get("text") or content.get("data", {}).get("text/plain", "")]
            )
        )

    reply = client.execute_interactive(cell, output_hook=show, timeout=60)
    return reply["content"]["status"], "".join(shown)


manager, client = start_new_kernel(kernel_name="gpuslice", startup_timeout=120)
try:
    print(json.dumps([run(client, cell) for cell in sys.argv[1:]]))
finally:
    manager.shutdown_kernel(now=True)
