"""The knowledge that a stage is given besides its rewards: teachers and a dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from everlearn.core.env_step import RecordedEpisode
from everlearn.policies.teachers import TeacherPolicy

_TeacherFactories = Mapping[str, Callable[[], TeacherPolicy]]


class _LazyKeys(Sequence[str]):
    def __init__(self, get_mapping: Callable[[], _TeacherFactories]) -> None:
        self._get_mapping = get_mapping

    def __getitem__(self, index: Any) -> Any:
        return list(self._get_mapping())[index]

    def __len__(self) -> int:
        return len(self._get_mapping())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


@dataclass(frozen=True)
class Guidance:
    """The validated `teachers`, `dataset` and `start_from` of one agent's call of `learn`.

    Attributes:
        teachers: The user's teachers.
        dataset: The user's episodes.
        start_from: The learned task that the user named as the source.
        digest: A hash of those three for the checkpoint key; empty if none is given.
        same_env_tasks: As for `Lesson`.
        find_teacher_factories: Returns what creates the teacher of each task in `teacher_tasks`.
            The first call may create envs.
    """

    teachers: Sequence[TeacherPolicy] = ()
    dataset: Sequence[RecordedEpisode] = ()
    start_from: str | None = None
    digest: str = ""
    same_env_tasks: Sequence[str] = ()
    find_teacher_factories: Callable[[], _TeacherFactories] = dict

    @property
    def teacher_tasks(self) -> Sequence[str]:
        """As for `Lesson`. The search for them runs only if a method reads them."""
        return _LazyKeys(self.find_teacher_factories)

    @property
    def dataset_step_count(self) -> int:
        """The number of transitions in the dataset."""
        return sum(len(episode.rewards) for episode in self.dataset)
