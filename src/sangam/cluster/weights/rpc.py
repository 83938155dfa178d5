"""Sends workers an RPC, and collects their results."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from sangam.cluster.members import Member, Members
from sangam.cluster.weights.messages import Rpc, RpcResult
from sangam.core.errors import RequestError, UnavailableError

_RPC_TIMEOUT_S = 1800.0  # NCCL's first operation, or a read from a lost mount, can wait for ever


class CollectiveRpc:
    """A worker has one RPC at a time, so callers must hold `lock`."""

    def __init__(self, members: Members) -> None:
        self.lock = asyncio.Lock()
        self._members = members
        self._answers: dict[Member, asyncio.Future[RpcResult]] = {}

    async def do(self, workers: Sequence[Member], rpc: Rpc) -> set[str]:
        return await self.do_each(dict.fromkeys(workers, rpc))

    async def do_each(self, rpcs: Mapping[Member, Rpc]) -> set[str]:
        """Wait for all, and return the names that they gave. One that dies is left out, unless all do."""
        answers = await asyncio.gather(*(self._ask(*pair) for pair in rpcs.items()))
        done = {worker: answer for worker, answer in zip(rpcs, answers, strict=True) if answer}
        if not done:
            raise UnavailableError("no worker is running")
        for worker, answer in done.items():
            if answer.error:
                alike = all(other.error == answer.error for other in done.values())
                raise RequestError(answer.error if alike else f"worker {worker.id}: {answer.error}")
        return {name for answer in done.values() for name in answer.names}

    def answered(self, worker: Member, answer: RpcResult) -> None:
        self._answers[worker].set_result(answer)

    async def _ask(self, worker: Member, rpc: Rpc) -> RpcResult | None:
        answer: asyncio.Future[RpcResult] = asyncio.Future()
        self._answers[worker] = answer
        death = asyncio.create_task(worker.dead.wait())
        either: list[asyncio.Future[Any]] = [answer, death]
        worker.send(rpc)
        try:
            await asyncio.wait(either, timeout=_RPC_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        finally:
            death.cancel()
            del self._answers[worker]
        if answer.done():
            return answer.result()
        if not worker.dead.is_set():
            self._members.remove(worker, f"did not finish a {type(rpc).__name__} within {_RPC_TIMEOUT_S:g} s")
        return None
