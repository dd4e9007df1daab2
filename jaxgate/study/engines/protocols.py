"""What a study gives to an engine, and what it can ask of one."""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

WORKER_VARIABLE = "JAXGATE_WORKER"  # is "1" in the processes that jaxgate starts


class Job(Protocol):
    """Work that stores its own result, and resumes if it is called again. cloudpickle must accept it."""

    @property
    def label(self) -> str:
        """Names the job in messages. It is the user's text, so it never reaches a script or a file name."""

    def __call__(self) -> None: ...


J = TypeVar("J", bound=Job)


class Engine(Protocol):
    """Runs one batch of jobs at a time."""

    def run(self, jobs: Sequence[J]) -> Iterator[J]:
        """Runs the jobs. Closing the iterator, or starting another batch, stops those that remain.

        When a job raises, no new job starts. Those in flight finish, and then the first error is raised.

        Args:
            jobs: Started in this order.

        Returns:
            The caller's own objects, each as it ends.
        """
