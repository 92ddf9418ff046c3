"""The collectives of the ranks that divide a stage's layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

_FEW_ROWS = 32  # for which one round of messages beats two of half the size


def own_rows(rows: int, part: int, parts: int) -> range:
    each = -(-rows // parts)
    return range(rows)[part * each : (part + 1) * each]


class LibraryTpGroup:
    """NCCL's own collectives, which a CUDA graph can hold.

    Two of torch's private methods are needed. A group that is not registered globally has public
    ones only for lists of tensors, which NCCL would copy into one buffer on every call.
    """

    def __init__(self, group: Any, sequence: bool) -> None:
        self._group, self._part = group, group.rank()
        self.size: int = group.size()
        self.sequence = sequence

    def own(self, rows: int) -> range:
        return own_rows(rows, self._part, self.size)

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        self._group.allreduce([x]).wait()

    def reduce_scatter(self, x: Tensor, out: Tensor) -> None:
        if len(x) % self.size == 0:
            self._group._reduce_scatter_base(out, x).wait()
        else:  # the library takes only equal parts
            self.all_reduce(x, x)
            out.copy_(self._rows_of(x, self._part))

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        if len(out) % self.size == 0:
            self._group._allgather_base(out, x).wait()
        else:
            self._rows_of(out.zero_(), self._part).copy_(x)
            self.all_reduce(out, out)

    def _rows_of(self, x: Tensor, part: int) -> Tensor:
        rows = own_rows(len(x), part, self.size)
        return x[rows.start : rows.stop]


class OrderedTpGroup(LibraryTpGroup):
    """The same from gloo's sends and receives, with every sum taken in the order of the ranks.

    Gloo's own collectives add in an order that depends on a row's place in the batch. They also
    take four times the CPU for a few rows, and its scatter copies the whole input.
    """

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        if len(x) <= _FEW_ROWS:
            self._sum(dict.fromkeys(range(self.size), x), x)
        else:
            self._sum(self._parts(x), own := self._rows_of(x, self._part))
            self._exchange(dict.fromkeys(range(self.size), own), self._parts(x))

    def reduce_scatter(self, x: Tensor, out: Tensor) -> None:
        self._sum(self._parts(x), out)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        parts = self._parts(out)
        self._exchange(dict.fromkeys(parts, x), parts)
        parts[self._part].numpy()[:] = x.numpy()

    def _parts(self, x: Tensor) -> dict[int, Tensor]:
        return {part: self._rows_of(x, part) for part in range(self.size)}

    def _exchange(self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor]) -> None:
        calls = (self._group.recv, received), (self._group.send, sent)
        pending = [
            call([rows], part, 0)
            for call, tensors in calls
            for part, rows in tensors.items()
            if part != self._part and len(rows)
        ]
        for work in pending:
            work.wait()

    def _sum(self, sent: Mapping[int, Tensor], out: Tensor) -> None:
        """Send each rank its term, and add up those for this one."""
        own = sent[self._part]
        terms = {part: own if part == self._part else own.new_empty(own.shape) for part in sent}
        if out.data_ptr() != own.data_ptr():
            terms[int(self._part == 0)] = out  # it is free until the first sum
        self._exchange(sent, terms)
        total, *rest = (term.numpy() for term in terms.values())
        with np.errstate(all="ignore"):  # the rows' padding can hold anything
            for term in rest:
                np.add(total, term, out=out.numpy() if term is rest[-1] else total)
