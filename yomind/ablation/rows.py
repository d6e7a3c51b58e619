"""The rows of each ablation table, as overrides of a preset. The other rows are tested against the first."""

import math
from collections.abc import Sequence
from pathlib import Path

from dataset_scripts.store import PreparedDataset
from hub_configs import load_preset
from modeling_yomind.configuration_yomind import CHOICES, YoMindConfig
from yomind.training.recipe import SettingValues

TABLES = {
    "methods": "Methods (the paper's table 1)",
    "regions": "Regions, with and without masking (the paper's table 2)",
    "modalities": "Modalities of the semantic set (the paper's table 3)",
    "descriptions": "Source of the descriptions (the paper's table 4)",
    "patches": "Number of voxel patches (the paper's table A5)",
    "alignment": "Kind of alignment",
}
DEFAULT_PATCH_COUNTS = (4, 8, 16)
STREAMS = ("ventral", "lateral", "parietal")  # each of the paper's streams is two of NSD's labels
CUMULATIVE_SET_COUNT = 3


def build_rows(
    table: str,
    data: PreparedDataset,
    preset: str,
    overrides: SettingValues,
    names: Sequence[str] | None = None,
    region_sets: Sequence[str | Sequence[str]] = (),
    description_files: Sequence[str | Path] = (),
    patch_counts: Sequence[int] = (),
    paper_steps: int | None = None,
) -> dict[str, SettingValues]:
    """Return the arguments of `train` for each row in `names`, in that order, or for the table's default rows."""
    if table not in TABLES:
        raise ValueError(f"table is {table!r}; expected one of {', '.join(TABLES)}.")
    for parameter, value, expected_table in (
        ("region_sets", region_sets, "regions"),
        ("description_files", description_files, "descriptions"),
        ("patch_counts", patch_counts, "patches"),
        ("paper_steps", paper_steps, "alignment"),
    ):
        if value and table != expected_table:
            raise ValueError(f"{parameter} belongs to the {expected_table} table, not to {table}. Omit it.")
    shared = dict(overrides)
    if table == "methods":
        rows = {"yomind": {}, **{name: _diff_from_paper(name, data) for name in ("mindsa", "mindgpt")}}
    elif table == "regions":
        order = [] if region_sets else shared.pop("regions", [])
        rows = _build_region_rows(data, region_sets, order, shared.get("subjects") or data.subjects)
    elif table == "modalities":
        rows = {"+".join(kinds): {"modalities": kinds} for kinds in (["image", "text"], ["image"], ["text"])}
    elif table == "descriptions":
        rows = _build_description_rows(description_files, "targets" if shared.get("targets") else "captions")
    elif table == "patches":
        rows = _build_patch_rows(patch_counts or DEFAULT_PATCH_COUNTS, preset)
    else:
        rows = {name: {"alignment": name} for name in CHOICES["alignment"]}
    if conflicts := [key for key in shared if any(key in row for row in rows.values())]:
        raise ValueError(f"The {table} table sets {conflicts[0]} itself, row by row. Omit {conflicts[0]}.")
    if table == "modalities" and not data.has_images:
        raise ValueError(f"{data.name} has no images, so its only modality is text. Prepare it with images.")

    names = names or ([*rows, "paper"] if paper_steps else list(rows))
    if table == "alignment":  # `paper` is slow, so it is not a default row
        rows["paper"] = {"preset": "paper"} | ({"max_steps": paper_steps} if paper_steps else {})
    if unknown := [name for name in names if name not in rows]:
        raise ValueError(f"The {table} table has no row {unknown[0]!r}; its rows are {', '.join(rows)}.")
    return {name: {"preset": preset} | shared | rows[name] for name in names}


def _diff_from_paper(preset: str, data: PreparedDataset) -> SettingValues:
    """Return the values in which `preset` differs from `paper`, so that they can override any other preset."""
    paper = load_preset("paper")
    return {
        key: value
        for section, values in load_preset(preset).items()
        for key, value in values.items()
        if paper[section].get(key) != value and (data.has_images or key != "modalities")
    }


def _build_region_rows(
    data: PreparedDataset, region_sets: Sequence[str | Sequence[str]], order: Sequence[str], subjects: Sequence[str]
) -> dict[str, SettingValues]:
    """Return two rows per set: `region_sets`, else NSD's streams, else prefixes of `order` or of the common regions."""
    first, *others = (data.voxels(subject).region_order for subject in subjects)
    common = [region for region in first if all(region in other for other in others)]
    streams = [label for stream in STREAMS for label in (f"mid{stream}", stream)]
    if region_sets:
        lists = [item.split(",") if isinstance(item, str) else list(item) for item in region_sets]
        sets = {"+".join(regions): regions for regions in lists}
    elif not order and set(streams) <= set(common):
        sets = {"+".join(STREAMS[:count]): streams[: 2 * count] for count in range(len(STREAMS), 0, -1)}
    elif regions := list(order or common):
        counts = [math.ceil(len(regions) * step / CUMULATIVE_SET_COUNT) for step in range(CUMULATIVE_SET_COUNT, 0, -1)]
        sets = {"+".join(regions[:count]): regions[:count] for count in counts}
    else:
        raise ValueError(f"The subjects of {data.name} have no region in common. Pass subjects that do.")
    return {
        f"{name}-{masking}": {"regions": regions, "alignment": alignment}
        for name, regions in sets.items()
        for masking, alignment in (("masked", "transport"), ("unmasked", "uniform"))
    }


def _build_description_rows(files: Sequence[str | Path], baseline_name: str) -> dict[str, SettingValues]:
    if not files:
        raise ValueError("The descriptions table needs description_files; `describe` writes such files.")
    rows: dict[str, SettingValues] = {baseline_name: {}}
    for path in map(Path, files):
        if path.stem in rows:
            raise ValueError(f"{path} would give a second row named {path.stem!r}. Rename the file.")
        rows[path.stem] = {"descriptions": str(path)}
    return rows


def _build_patch_rows(patch_counts: Sequence[int], preset: str) -> dict[str, SettingValues]:
    """The preset's voxel patch count comes first and keeps its `patching`. The other counts use even patching."""
    preset_count = load_preset(preset)["model"].get("num_patches", YoMindConfig.num_patches)
    return {
        str(count): {"num_patches": count} | ({} if count == preset_count else {"patching": "even"})
        for count in sorted(patch_counts, key=lambda count: count != preset_count)
    }
