"""The commands. Slow imports are deferred until a command runs, so that --help is fast."""

import json
import signal
import sys
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, CycloptsError, Parameter, Token
from cyclopts.validators import Number

from everlearn import __version__
from everlearn.core.errors import RunError, UsageError, UsageWarning, print_warning

if TYPE_CHECKING:
    from everlearn.envs.task import Task
    from everlearn.experiments.reports.study import Study

app = App(
    name="everlearn",
    help="""Continual reinforcement learning across tasks with different inputs and actions.

    Each command has its own --help. For a first result, run:

        everlearn train demo --out runs/demo
    """,
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_int_as_exit_code_else_zero",
    suppress_keyboard_interrupt=False,
)

Imports = Annotated[tuple[str, ...], Parameter(name="--import", show_default=False)]


def _parse_integer(_: object, tokens: Sequence[Token]) -> int:
    """Parse an integer strictly: cyclopts rounds `2.5`, and reads `30.000` as 30."""
    from everlearn.core.validation import validate_value
    from everlearn.experiments.literals import require_unambiguous_integer

    name, text = tokens[0].keyword or "The value", tokens[0].value
    require_unambiguous_integer(name, text)
    return int(validate_value(name, _parse_value(text), int))


Integer = Annotated[int, Parameter(converter=_parse_integer)]
OptionalInteger = Annotated[int | None, Parameter(converter=_parse_integer)]


@app.command
def train(
    what: str,
    /,
    *,
    out: Path,
    methods: str | None = None,
    seeds: str | None = None,
    recipe: str | None = None,
    steps: OptionalInteger = None,
    settings: Annotated[tuple[str, ...], Parameter(name="--set", show_default=False)] = (),
    start: Annotated[Path | None, Parameter(name="--from")] = None,
    redo: Annotated[tuple[str, ...], Parameter(show_default=False)] = (),
    jobs: Annotated[OptionalInteger, Parameter(validator=Number(gte=1))] = None,
    checkpoint_every: Annotated[float | None, Parameter(validator=Number(gte=0, lte=1e9))] = None,
    device: str = "auto",
    scheduler: str | None = None,
    imports: Imports = (),
) -> int:
    """Train agents on a sequence of tasks.

    Flags override the file. Running the same command again resumes from the last checkpoint.

    For example:

        everlearn train CartPole-v1 --steps 30000 --out runs/pole
        everlearn train study.toml --seeds 3 --set gamma=0.9 --out runs/study

    Args:
        what: An experiment file, a preset's name (see `everlearn presets`), or an env: a Gymnasium
            id or module:factory.
        out: The directory for report.html, results.json and each METHOD/seed-N/agent.
        methods: Comma-separated: grow (the default), learn-to-grow, soft-module, finetune, scratch,
            ewc, packnet, progressive, or module:Class.
        seeds: A count (3 is seeds 0 to 2), or a comma-separated list such as 5,8.
        recipe: The network and default settings: fast (the default), or paper for the papers'.
        steps: Env steps for every task. By default the file's, or 100,000 for an env.
        settings: A setting for every task, as key=value: gamma=0.9, reservoir.units=64. May be
            repeated. docs/settings.md lists them.
        start: The directory of a saved agent to start from. Its method and recipe stay.
        redo: A method whose runs in the directory are deleted and trained again. Your own files
            in their directories are kept. May be repeated.
        jobs: Processes that train at once. By default, as many as cores and memory allow.
        checkpoint_every: Seconds between checkpoints. By default 20, or more where saving is slow.
        device: cpu, cuda, cuda:N, or auto, which trains large stages on a GPU.
        scheduler: A Dask scheduler, as tcp://HOST:8786, whose workers then do the training.
        imports: Allow a module of yours that the --from agent names. May be repeated.
    """
    from everlearn.cli import display
    from everlearn.core.settings import PositiveInt
    from everlearn.core.validation import validate_value
    from everlearn.experiments.parsing import CommandLineOverrides, read_experiment
    from everlearn.experiments.reports.study import Study
    from everlearn.experiments.runner import run_experiment

    _extend_module_path(Path.cwd(), Path(what).expanduser().absolute().parent)
    setting_literals = dict(map(_parse_setting, settings))
    flags = CommandLineOverrides(
        methods=None if methods is None else _split_names(methods),
        seeds=None if seeds is None else _parse_value(f"[{seeds}]" if "," in seeds else seeds),
        recipe=recipe,
        steps=None if steps is None else validate_value("--steps", steps, PositiveInt),
        settings={key: _parse_value(text) for key, text in setting_literals.items()},
        device=device,
        start=start and start.expanduser(),
        imports=list(imports),
        checkpoint_every=checkpoint_every,
        literals=setting_literals | {"seeds": seeds or ""},
    )
    experiment = read_experiment(what, flags)
    out = out.expanduser()
    with display.show_progress_bars() as show_progress, _treat_sigterm_as_interrupt():
        result = run_experiment(
            experiment, out, jobs, show_progress, _split_names(",".join(redo)), scheduler
        )
    if result.runs:
        display.print_returns(result.runs)
        display.print_metrics(result.metrics)
        display.print_diverged_runs(result.runs)
        print(f"Results: {result.results_path}", flush=True)
        try:
            _write_report([Study(out.resolve().name, result.runs, result.metrics)], out)
        except Exception as error:  # The training succeeded, and its results are on disk.
            print_warning(f"No report was written: {error}. `everlearn report` tries again.")
    return max((_report_error(error, label) for label, error in result.failures.items()), default=0)


@app.command(name="eval")
def evaluate(
    agent: Path,
    /,
    *,
    task: str | None = None,
    episodes: Integer = 10,
    seed: Integer = 0,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    device: str = "auto",
    imports: Imports = (),
) -> int:
    """Play greedy episodes with a saved agent, and print the env's own scores.

    For example:

        everlearn eval runs/pole/grow/seed-0/agent --episodes 100

    Args:
        agent: A saved agent's directory. train leaves one in OUT/METHOD/seed-N/agent.
        task: The name of one task, or module:name of its Task. By default, all of them.
        episodes: Episodes for each task.
        seed: The first episode's seed. Each further episode takes the next.
        as_json: Print JSON: the mean and the returns of each task.
        device: auto (the CPU), cpu, cuda or cuda:N.
        imports: Allow a module of yours that holds the agent's env, method or layers. Nothing is
            imported otherwise. May be repeated.
    """
    from everlearn.agent.loading import load
    from everlearn.cli import display

    if imports or ":" in (task or ""):
        _extend_module_path(Path.cwd())
    loaded = load(agent, device, imports=imports)
    evaluations, failures = {}, {}
    for selected in loaded.tasks if task is None else [_resolve_task_flag(task, loaded.tasks)]:
        try:
            evaluation = loaded.evaluate(selected, episodes, seed)
            evaluations[selected if isinstance(selected, str) else selected.name] = evaluation
        except UsageError as error:  # One unavailable env must not hide the other scores.
            failures[str(error)] = error
    if evaluations and as_json:
        print(json.dumps({n: {"mean": e.mean, **vars(e)} for n, e in evaluations.items()}))
    elif evaluations:
        display.print_evaluations(evaluations)
    return max(map(_report_error, failures.values()), default=0)


@app.command
def play(
    agent: Path,
    /,
    *,
    task: str,
    video: Path | None = None,
    episodes: Integer = 1,
    seed: Integer = 0,
    max_steps: OptionalInteger = None,
    imports: Imports = (),
) -> None:
    """Watch a saved agent play a task, in a window or as a video.

    It needs the extra `video`.

    For example:

        everlearn play runs/pole/grow/seed-0/agent --task CartPole-v1 --video pole.mp4

    Args:
        agent: A saved agent's directory. train leaves one in OUT/METHOD/seed-N/agent.
        task: The task's name. For one that was made from Python objects, module:name of its Task.
        video: An .mp4, .webm or .gif file to write, in place of the window.
        episodes: How many episodes to play.
        seed: The first episode's seed. Each further episode takes the next.
        max_steps: The step limit of an episode. By default, the env's time limit or else 3,000.
        imports: Allow a module of yours that holds the agent's env, method or layers. Nothing is
            imported otherwise. May be repeated.
    """
    from everlearn.agent import playback
    from everlearn.agent.loading import load
    from everlearn.cli import display

    if imports or ":" in task:
        _extend_module_path(Path.cwd())
    loaded = load(agent, "cpu", imports=imports)
    selected_task = _resolve_task_flag(task, loaded.tasks)
    scores = playback.play(
        loaded, selected_task, video, episodes=episodes, seed=seed, max_steps=max_steps
    )
    display.print_evaluations({task: scores})
    if video:
        print(f"Video: {video}")


@app.command
def export(agent: Path, /, *, task: str, onnx: Path, imports: Imports = ()) -> None:
    """Write one task's policy as one ONNX file, which takes the env's raw observations.

    The file holds the task's scaling and memory too. Writing it needs the extra `onnx`.

    For example:

        everlearn export runs/pole/grow/seed-0/agent --task CartPole-v1 --onnx pole.onnx

    Args:
        agent: A saved agent's directory. train leaves one in OUT/METHOD/seed-N/agent.
        task: The task's name, which is its env id unless it was given another, or module:name of
            its Task.
        onnx: The file to write.
        imports: Allow a module of yours that holds the agent's env, method or layers. Nothing is
            imported otherwise. May be repeated.
    """
    from everlearn.agent.loading import load

    if imports or ":" in task:
        _extend_module_path(Path.cwd())
    loaded = load(agent, "cpu", imports=imports)
    loaded.export(_resolve_task_flag(task, loaded.tasks), onnx)
    print(f"Policy: {onnx}")


@app.command
def report(directory: Path, /, *others: Path, out: Path | None = None) -> int:
    """Write the report of one or more experiments, finished or in progress.

    For example:

        everlearn report runs/study runs/baselines --out comparison.html

    Args:
        directory: A directory that train writes to.
        others: More directories. Those with the same tasks are compared with each other.
        out: The page to write (NAME.html), or its directory. By default, the first directory.
    """
    from everlearn.cli import display
    from everlearn.experiments.reports.study import read_studies

    studies = read_studies([path.expanduser() for path in (directory, *others)])
    for study in studies:
        display.print_metrics(study.metrics)
        display.print_diverged_runs(study.runs)
    return 0 if _write_report(studies, (out or directory).expanduser()) else 1


@app.command
def presets(name: str | None = None, /) -> None:
    """List the presets, or print one to start your own experiment file from.

    For example:

        everlearn presets demo > study.toml

    Args:
        name: The preset to print. Without it, all are listed.
    """
    from everlearn.experiments.presets import list_presets, read_preset

    if name is not None:
        print(read_preset(name), end="")
        return
    width = max(map(len, list_presets()))
    for preset in list_presets():
        print(f"{preset:<{width}}  {read_preset(preset).splitlines()[0].removeprefix('# ')}")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A usage error exits with 2, and any other foreseeable failure with 1."""
    with warnings.catch_warnings():
        warnings.simplefilter("once", UsageWarning)
        warnings.showwarning = print_warning
        try:
            return int(app(arguments, exit_on_error=False, print_error=False))
        except (CycloptsError, UsageError, RunError, OSError) as error:
            return _report_error(error)
        except KeyboardInterrupt as interruption:
            can_resume = "train" in (sys.argv[1:] if arguments is None else arguments)[:1]
            print(
                "Interrupted." + " The same command resumes from here." * can_resume,
                file=sys.stderr,
            )
            return 128 + (signal.SIGTERM if interruption.args else signal.SIGINT)


@contextmanager
def _treat_sigterm_as_interrupt() -> Iterator[None]:
    """Let SIGTERM unwind the stack, so that jobs in other processes are stopped and waited for."""

    def raise_interrupt(number: int, _: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt(number)

    previous_handler = signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _write_report(studies: Sequence["Study"], out: Path) -> bool:
    """Write the report and print its paths. Return whether it has all its figures."""
    from everlearn.experiments.reports.report import write_report

    result = write_report(studies, out)
    for problem in result.problems:
        print_warning(problem)
    print(f"Tables and figures: {result.files}\nReport: {result.page}")
    return not result.problems


def _report_error(error: Exception, subject: str = "") -> int:
    if isinstance(error, CycloptsError):
        error.verbose = False
    print(f"Error{subject and ' in '}{subject}: {error}", file=sys.stderr)
    return 2 if isinstance(error, CycloptsError | UsageError) else 1


def _extend_module_path(*directories: Path) -> None:
    sys.path += [str(directory) for directory in directories if str(directory) not in sys.path]


def _resolve_task_flag(text: str, task_names: Sequence[str]) -> "str | Task":
    """Return a learned task's name as it is, or import the `Task` that `module:name` refers to."""
    from everlearn.core.imports import resolve_reference
    from everlearn.envs.task import Task

    if ":" not in text or text in task_names:
        return text
    task = resolve_reference(text)
    return task if isinstance(task, Task) else Task(task)


def _split_names(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def _parse_setting(assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise UsageError(f"--set takes key=value, not {assignment!r}.")
    return key.strip(), value


def _parse_value(text: str) -> Any:
    """Parse `text` as a TOML value, or else return it as a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()
