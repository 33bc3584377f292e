"""Every rank of a tensor-parallel group copies its own share, and a transfer ends when the last has."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from moeserve.engine.interface import Copier
from moeserve.engine.mailbox import Mailbox
from moeserve.engine.peers import POLL_SECONDS
from moeserve.scheduler.transfers import Finished, Transfer


class GroupCopier:
    """Runs on the group's leader. Creating one waits until each follower has described its caches."""

    def __init__(self, own: Copier, mailbox: Mailbox, followers: Sequence[str]) -> None:
        self._own, self._mailbox, self._followers = own, mailbox, followers
        self._ends: defaultdict[int, list[Finished]] = defaultdict(list)
        while len(mailbox.manifests) < len(followers):
            mailbox.fetch(POLL_SECONDS)
        self.host, self.traits = own.host, own.traits
        self.manifest = msgspec.msgpack.encode(
            [own.manifest, *(mailbox.manifests[each] for each in followers)]
        )

    def start(self, transfer: Transfer) -> None:
        self._mailbox.send(self._followers, transfer)
        self._own.start(transfer)

    def finished(self) -> list[Finished]:
        ends, self._mailbox.finished = self._mailbox.finished + self._own.finished(), []
        whole = []
        for end in ends:
            self._ends[end.id].append(end)
            if len(self._ends[end.id]) > len(self._followers):
                whole.append(max(self._ends.pop(end.id), key=lambda each: each.error is not None))
        return whole
