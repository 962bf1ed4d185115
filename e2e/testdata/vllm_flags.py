"""Has vLLM parse and check each command line of `vllm serve` in a JSON list."""

import json
import sys

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

command = ServeSubcommand()
parser = FlexibleArgumentParser()
command.subparser_init(parser.add_subparsers(dest="subparser"))
lines = json.loads(sys.argv[1])
for line in lines:
    args = parser.parse_args(["serve", *line])
    command.validate(args)
    if args.tool_call_parser:
        ToolParserManager.get_tool_parser(args.tool_call_parser)
    if args.reasoning_parser:
        ReasoningParserManager.get_reasoning_parser(args.reasoning_parser)
print("parsed", len(lines))
