"""The `yomind` command. A subcommand calls one public function, and has a flag for each of its parameters."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Group, Parameter, validators

from yomind import __version__
from yomind.cli import output
from yomind.cli.command import Command
from yomind.core.errors import format_error

USAGE_ERROR_STATUS = 2
_EXCLUSIVE = Parameter(group=Group("Stimuli in the report (choose one)", validator=validators.MutuallyExclusive()))

COMMANDS = {
    "demo": Command("run_demo", "Train on simulated subjects and print captions.", defaults={"out": "demo"}),
    "prepare": Command("prepare", "Turn NSD, DIR or your own scans into a dataset.", positional=["path"]),
    "resplit": Command("hold_out_clusters", "Copy a dataset with semantic clusters held out.", output.print_path),
    "describe": Command("describe", "Write a description of every image, or import descriptions."),
    "train": Command("train", "Train a model."),
    "eval": Command("evaluate", "Caption the test split and score it beside controls.", output.print_evaluation),
    "crossval": Command(
        "cross_validate_model", "Train per fold, and score all held-out trials.", output.print_cross_validation
    ),
    "score": Command("score", "Score a file of captions.", output.print_scores, ["predictions", "references"]),
    "caption": Command("caption", "Print a caption for each trial of a betas file.", output.print_captions, ["betas"]),
    "explain": Command(
        "explain",
        "Map the transport plan over images and words.",
        parameters={
            "out": Parameter(required=True),
            "show": _EXCLUSIVE,
            "stimuli": _EXCLUSIVE,
            "modalities": Parameter(choices=["image", "text"]),
        },
    ),
    "brainmap": Command(
        "compute_brain_maps",
        "Map the voxels that carry a word or sentence.",
        parameters={"output_directory": Parameter(required=True)},
    ),
    "adapt": Command("adapt", "Add new subjects to a trained model."),
    "ablate": Command("ablate", "Run one of the paper's ablation tables.", output.print_ablation, ["table"]),
    "reconstruct": Command("reconstruct", "Decode images with Stable Diffusion.", output.print_reconstruction),
}


def build_app(selected_name: str | None) -> App:
    """Return the parser. Only the subcommand `selected_name` gets its flags, since that reads source files."""
    app = App(
        "yomind",
        help="Captions from fMRI.",
        version=__version__,
        help_format="plaintext",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for index, (name, command) in enumerate(COMMANDS.items()):
        subcommand = app.command(App(name, help=command.summary, sort_key=index))
        if name == selected_name:
            command.register(subcommand)
    return app


def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand. Expected errors end with one message, or with a traceback if YOMIND_TRACEBACK is 1."""
    tokens = list(sys.argv[1:] if argv is None else argv)
    logging.basicConfig(format="%(message)s")
    for package in ("yomind", "dataset_scripts"):
        logging.getLogger(package).setLevel(logging.INFO)
    # Before torch loads: on Linux, huge pages make its large tensors several times cheaper to allocate.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    show_traceback = os.environ.get("YOMIND_TRACEBACK", "0") not in ("", "0")

    app = build_app(tokens[0] if tokens else None)
    command_names, apps, arguments = app.parse_commands(tokens)
    program = " ".join(["yomind", *command_names[:1]])
    try:
        app(tokens, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        print(f"{program}: {error}", file=sys.stderr)
        raise SystemExit(USAGE_ERROR_STATUS) from None
    except KeyboardInterrupt:
        if show_traceback:
            raise
        print(f"{program}: Interrupted. Repeat the command to finish it.", file=sys.stderr)
        raise SystemExit(128 + signal.SIGINT) from None
    except Exception as error:
        if show_traceback or (message := format_error(error)) is None:
            raise
        raise SystemExit(f"{program}: {message}") from error
    if not arguments and apps[-1].default_command is None:  # a subcommand is missing, and cyclopts has listed them
        raise SystemExit(USAGE_ERROR_STATUS)
