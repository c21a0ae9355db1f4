"""The settings and package versions of a study, without repetition."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from everlearn.experiments.directory import StageResult
from everlearn.experiments.reports.study import Study

_MAX_LABELS = 12


class SettingValue(NamedTuple):
    """A setting's value, and the variants with it. `labels` is empty if all, or if swept."""

    text: str
    labels: str


SettingListing = dict[str, list[SettingValue]]


def collect_provenance(study: Study) -> dict[str, SettingListing]:
    """Collect the versions, the experiment's requests and each stage's settings."""
    variants = study.variants.items()
    return {
        "Versions": _build_listing(
            study, {label: [r.versions for r in records] for label, records in variants}
        ),
        "Experiment": _build_listing(
            study,
            {
                label: [records[0].request | {"seeds": [run.seed for run in records]}]
                for label, records in variants
            },
        ),
        **{
            f"Stage {number}: {key}": _build_listing(
                study,
                {label: map(_get_stage_settings, records) for label, records in stages.items()},
            )
            for number, (key, stages) in enumerate(study.stages_by_key.items(), start=1)
        },
    }


def _get_stage_settings(stage: StageResult) -> dict[str, Any]:
    task = {f"task.{key}": value for key, value in stage.request["task"].items()}
    request = {
        key: value for key, value in stage.request.items() if key not in ("task", "settings")
    }
    return task | request | stage.settings


def _build_listing(study: Study, tables: Mapping[str, Iterable[dict[str, Any]]]) -> SettingListing:
    labels_by_value: dict[str, dict[str, dict[str, None]]] = {}
    for label, entries in tables.items():
        previous = None
        for table in entries:
            if table != previous:  # Seeds nearly always agree.
                for key, value in table.items():
                    value_text = value if isinstance(value, str) else json.dumps(value)
                    labels_by_value.setdefault(key, {}).setdefault(value_text, {})[label] = None
            previous = table

    methods: dict[str, set[str]] = {}
    for label in tables:
        methods.setdefault(study.variants[label][0].method, set()).add(label)
    swept = {key for label in tables for key in study.variants[label][0].sweep}

    def format_labels(labels: Mapping[str, None]) -> str:
        if len(labels) == len(tables):
            return ""
        complete_methods = {
            method: entries for method, entries in methods.items() if entries <= labels.keys()
        }
        covered = set().union(*complete_methods.values())
        names = [*complete_methods, *(label for label in labels if label not in covered)]
        omitted_count = len(names) - _MAX_LABELS
        return "; ".join(names[:_MAX_LABELS]) + (
            f"; and {omitted_count:,} more" if omitted_count > 0 else ""
        )

    return {
        key: [
            SettingValue(text, "" if key in swept else format_labels(labels))
            for text, labels in values.items()
        ]
        for key, values in labels_by_value.items()
    }
