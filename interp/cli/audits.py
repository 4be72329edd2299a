"""The commands that profile, compare and audit groups."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from interp.cli import options
from interp.serving import DEFAULT_WORKSPACE_PATH, format_workspace_flag
from interp.text import format_table

app = typer.Typer()
AllConcepts = Annotated[bool, Option("--all-concepts", description="Use every concept, not only the aesthetic ones.")]
_SELECTOR_HELP = "A group, movement, family or kind, or COLUMN=VALUE."


@app.command("profile", summary="Summarise each group's concepts.")
def profile_groups(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    dictionary: options.DictionaryId = None,
    as_json: options.Json = False,
) -> None:
    """Profile every group, and compare generators that share prompts."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    terminal.report_outcomes(workspace.profile())


@app.command("audit", summary="Find each generator's default style.")
def run_audit(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    all_concepts: AllConcepts = False,
    photo: Annotated[
        list[str] | None, Option(description=f"Part of the photographic reference. {_SELECTOR_HELP}")
    ] = None,
    artwork: Annotated[
        list[str] | None, Option(description=f"Part of the art-historical reference. {_SELECTOR_HELP}")
    ] = None,
    reencode: Annotated[
        bool | None, Option(description="Check what compression alone moves. By default, where file formats differ.")
    ] = None,
    seed: Annotated[int, Option(description="For the random splits, folds and samples.")] = 0,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Audit generators' defaults: what sets each apart, how stable that is, and how it changes by release."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary, device=device)
    terminal.report_outcomes(
        workspace.audit(
            all_concepts=all_concepts, photo=photo or (), artwork=artwork or (), reencode=reencode, seed=seed
        )
    )
    dictionary_flag = f" --dictionary {dictionary}" if dictionary else ""
    terminal.say(
        f"\n`louvre report{format_workspace_flag(workspace_path)}{dictionary_flag}` writes this up with figures and "
        "tables."
    )


@app.command("compare", summary="Show how two directories, artists or generators differ.")
def compare_groups(
    a: Annotated[str, Argument(description=_SELECTOR_HELP)],
    b: Annotated[str | None, Argument(description="The other. Without it, the first one's profile is shown.")] = None,
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    profile: Annotated[str, Option(description="aesthetic (the plain mean) or style (Equation 2).")] = "aesthetic",
    all_concepts: AllConcepts = False,
    cohort: Annotated[str | None, Option(description="The prompt set on which to take generators.")] = None,
    top: Annotated[int, Option(ge=1, description="Concepts to print in each list. --json has all.")] = 8,
    dictionary: options.DictionaryId = None,
    as_json: options.Json = False,
) -> None:
    """Compare two generators, versions, artists or movements; or show one's profile with intervals."""
    from interp.tabular.tables import to_json_rows

    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary)
    if b is None:
        group_profile = workspace.group_profile(a, all_concepts=all_concepts, cohort=cohort)
        concepts = to_json_rows(group_profile.concepts)
        table = _format_concept_table(
            concepts[:top], "mean", "ci_low", "ci_high", "presence", "style_weight", "survival"
        )
        json_payload = {"name": group_profile.name, "notes": group_profile.notes, "concepts": concepts}
        terminal.print_result(json_payload, "\n\n".join([group_profile.name, table, "\n".join(group_profile.notes)]))
        return
    comparison = workspace.compare(a, b, profile=profile, all_concepts=all_concepts, cohort=cohort)
    sections = [f"a: {comparison.a}\nb: {comparison.b}\n{comparison.headline}"]
    columns = ["a", "b", "effect", *(["ci_low", "ci_high", "q", "discovery"] if comparison.tested else [])]
    columns += ["survival_a", "survival_b"] if comparison.profile == "style" else []
    for title, rows in (
        ("More in a", comparison.shed),
        ("More in b", comparison.gained),
        ("Shared", comparison.shared),
    ):
        sections.append(
            f"{title}\n{_format_concept_table(to_json_rows(rows[:top]), *columns) if len(rows) else 'Nothing.'}"
        )
    json_payload = vars(comparison) | {
        "concepts": to_json_rows(comparison.concepts),
        "examples": to_json_rows(comparison.examples),
    }
    terminal.print_result(json_payload, "\n\n".join([*sections, "\n".join(comparison.caveats)]))


def _format_concept_table(rows: list[dict[str, Any]], *columns: str) -> str:
    display_rows = [row | {"label": f"{row['label']} (weak)"} if row["weak"] else row for row in rows]
    return format_table(display_rows, ["concept", "label", *columns])


@app.command("report", summary="Write the audit as one page, with its tables and figures.")
def write_report(
    workspace_path: options.WorkspacePath = DEFAULT_WORKSPACE_PATH,
    output: Annotated[
        Path | None,
        Option("--output", "-o", description="A directory, or a name ending in .html. By default, in the workspace."),
    ] = None,
    dictionary: options.DictionaryId = None,
    device: options.Device = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write the audit as one HTML file, with tables and figures beside it. Audits first if that is needed."""
    workspace, terminal = options.open_workspace(workspace_path, as_json, dictionary=dictionary, device=device)
    terminal.report_outcomes(workspace.report(output, force=force))
