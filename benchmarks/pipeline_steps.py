"""Every command with its Python call, in the order in which benchmarks/pipeline.py runs them.

They run in a sibling directory of their inputs. `w` is a new `Workspace` at the default path; `hosted` selects the
loopback server. The placeholders in braces are filled from the workspace's state at that step.
"""

from typing import NamedTuple

LOOPBACK_NOTE, TINY_MODEL_NOTE = "loopback labeller", "tiny diffusion model"
_HOSTED_FLAGS = "--provider openai --model {model} --base-url {base_url} --price 0,0 --yes"
_SAMPLING_FLAGS = "--limit 8 --steps 2"
_SAMPLING_KEYWORDS = "limit=8, arguments=dict(num_inference_steps=2)"


class BenchmarkStep(NamedTuple):
    command: str
    call: str | None
    """None if the command has no Python equivalent."""
    note: str = ""
    large: str = "both"
    """What is timed on the large input: "both", the "command" alone, or "nothing" where it takes no input."""

    @property
    def name(self) -> str:
        words = self.command.split()
        return " ".join(words[: 2 if words[0] in ("sae", "review", "prompts") else 1])


STEPS = (
    BenchmarkStep("--help", None, large="nothing"),
    BenchmarkStep("doctor", "w.doctor()", large="nothing"),
    BenchmarkStep(
        "demo --top 8 -w demo",
        "Workspace('demo').demo(8)",
        f"624 images, `--top 8`; 1 of the encoder's blocks; {LOOPBACK_NOTE}",
        "nothing",
    ),
    BenchmarkStep("catalog ../more -o new.csv", "w.catalog('../more', 'new.csv')", "a tenth"),
    BenchmarkStep(
        f"run ../pictures --top 8 {_HOSTED_FLAGS}",
        "Workspace(label=hosted).run('../pictures', top=8, yes=True)",
        f"first, `--top 8`; {LOOPBACK_NOTE}",
        "command",
    ),
    BenchmarkStep(
        f"run ../pictures --top 8 {_HOSTED_FLAGS}",
        "Workspace(label=hosted).run('../pictures', top=8, yes=True)",
        "second",
    ),
    BenchmarkStep("status", "w.status()"),
    BenchmarkStep("status --verify", "w.verify()", "`--verify`"),
    BenchmarkStep("repair", "w.repair()", "nothing is damaged"),
    BenchmarkStep("add ../more", "w.add('../more')", "a tenth more", "command"),
    BenchmarkStep("index", "w.index()", "after `add`"),
    BenchmarkStep("profile", "w.profile()"),
    BenchmarkStep("remove ../more", "w.remove('../more')"),
    BenchmarkStep("train --seed 1", "w.train(seed=1)"),
    BenchmarkStep(
        "sweep --axis k=8,16 --set steps=50",
        "Workspace(train=dict(steps=50)).sweep(dict(k=[8, 16]))",
        "2 dictionaries of 50 steps",
    ),
    BenchmarkStep("sae list", "w.dictionaries()"),
    BenchmarkStep("sae compare {current} {other}", "w.agreement('{current}', '{other}')"),
    BenchmarkStep("sae use {current}", "w.use('{current}')"),
    BenchmarkStep(f"run --top 8 {_HOSTED_FLAGS}", "Workspace(label=hosted).run(top=8, yes=True)", "after `remove`"),
    BenchmarkStep("render --top 16", "w.render(16)", "8 more", "command"),
    BenchmarkStep("label --top 9", "w.label(9)", "1 more, the first made locally", "command"),
    BenchmarkStep("score --top 1", "w.score(1)", "1, locally", "command"),
    BenchmarkStep(f"label --top 64 {_HOSTED_FLAGS}", "w.label(64, yes=True, **hosted)", f"`--top 64`; {LOOPBACK_NOTE}"),
    BenchmarkStep("taxonomy", "w.taxonomy()", "by the lexicon"),
    BenchmarkStep("review edit {concept} --name mine", "w.edit({concept}, name='mine')"),
    BenchmarkStep("review export -o sheet.csv", "w.export_review('sheet.csv')"),
    BenchmarkStep("review undo", "w.undo()"),
    BenchmarkStep("review import sheet.csv", "w.import_review('sheet.csv')", "unchanged"),
    BenchmarkStep("review list", "w.edits()"),
    BenchmarkStep("sae export -o bundle", "w.export_dictionary('bundle')"),
    BenchmarkStep("sae import bundle -w other", "Workspace('other').import_dictionary('bundle')"),
    BenchmarkStep("export codes -o codes.csv", "w.export('codes', 'codes.csv')", "`codes`, as CSV"),
    BenchmarkStep("style artist-0", "w.style_profile('artist-0')"),
    BenchmarkStep(
        "stylize ../pictures/photos/0.jpg -s artist-0 -o styled.png --size 256",
        "w.stylize('../pictures/photos/0.jpg', 'artist-0', 'styled.png', size=256)",
        "1 picture of 256 px",
        "command",
    ),
    BenchmarkStep(
        "strengths {concept} --alphas 0.2,1 -o sheet.png",
        "w.contact_sheet([{concept}], 'sheet.png', [0.2, 1])",
        "2 strengths",
        "command",
    ),
    BenchmarkStep(
        "evaluate --n-artists 2 --works 10 --n-content 1 --size 256 --skip vgg,lpips,clip",
        "w.evaluate(n_artists=2, works=10, n_content=1, size=256, skip=['vgg', 'lpips', 'clip'])",
        "2 artists, 1 picture, the judge alone",
        "command",
    ),
    BenchmarkStep("compare generator-0 generator-1", "w.compare('generator-0', 'generator-1')"),
    BenchmarkStep("audit --no-reencode", "w.audit(reencode=False)", "`--no-reencode`"),
    BenchmarkStep("report", "w.report()"),
    BenchmarkStep("select --like artist-0 --top 80", "w.select('artist-0', 20)", "20 images"),
    BenchmarkStep("prompts check", "w.check_prompts()", large="nothing"),
    BenchmarkStep("prompts export -o prompts.csv", "w.export_prompts('prompts.csv')", large="nothing"),
    BenchmarkStep(
        "finetune ../model artist-0 --like artwork --steps 2 --batch-size 2 --no-monitor -o tuned",
        "w.finetune('../model', 'artist-0', 'tuned', like='artwork', steps=2, batch_size=2, monitor=False)",
        f"2 steps with the profile loss; {TINY_MODEL_NOTE}",
        "command",
    ),
    BenchmarkStep(
        f"monitor tuned {_SAMPLING_FLAGS}",
        f"w.monitor('tuned', {_SAMPLING_KEYWORDS})",
        f"8 prompts; {TINY_MODEL_NOTE}",
        "command",
    ),
    BenchmarkStep(
        f"generate ../model {_SAMPLING_FLAGS}",
        f"w.generate('../model', {_SAMPLING_KEYWORDS})",
        f"8 prompts; {TINY_MODEL_NOTE}",
        "command",
    ),
)
STEP_AFTER_PAGES = "generate"
"""The dashboards are timed before this step, whose new images make every result stale."""

SCALE_COMMANDS = {
    "add": "embeddings.npy --space random --catalog catalog.parquet",
    "train": "--concepts 2048 --k 32 --batch-size 4096 --steps 20",
    "index": "",
    "profile": "",
    "export codes": "-o codes.parquet",
    "status": "",
    "run": "",
    "run embeddings.npy": "",
}
"""The commands on precomputed embeddings, with their options."""
