"""The ways to drive a model whose calls depend on each other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from qtool.feeds import Feed, Outputs, Run, Workload


class Stream(Workload):
    """One call for each feed. A feed that lacks the state gets it from the call before."""

    ordered = True

    def calls(self, run: Run, feeds: Iterable[Feed]) -> Iterator[tuple[Feed, Outputs]]:
        carried: Feed = {}
        for partial in feeds:
            feed = carried | partial
            outputs = run(feed)
            carried = {target: outputs[source] for source, target in self.state.items()}
            yield feed, outputs


def workload_of(state: Mapping[str, str]) -> Workload:
    return Stream(state) if state else Workload()
