"""Give only a goal: the meta agent plans a crew, writes a tool if it lacks one, and judges the result.

python examples/meta_agent.py "Make a tool that computes factorials, and use it for 17."
"""

import argparse
from pathlib import Path

from microcrew.meta import MetaAgent, Toolbox
from microcrew.toolkits import Files

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("goal", nargs="?", default="Make a tool that computes factorials, and use it for 17.")
    parser.add_argument("--llm", help='such as "local" or "groq:openai/gpt-oss-120b"')
    parser.add_argument("--folder", type=Path, default="meta_output", help="for its files, tools, plan and report")
    arguments = parser.parse_args()

    toolbox = Toolbox(arguments.folder / "tools")
    meta = MetaAgent(Files(arguments.folder / "files"), arguments.llm, toolbox=toolbox, ask=False, max_plans=2)
    result = meta.run(arguments.goal)

    print(f"\n{result}\n")
    print("Tools:", ", ".join(tool.name for tool in toolbox.tools) or "none")
    print("Report:", result.report(arguments.folder / "run.html"))
    verdict = result["Judge"].output
    if result.status == "done" and (verdict.met or verdict.unchecked):
        print("Plan:", meta.save(arguments.folder / "plan.yaml"))
