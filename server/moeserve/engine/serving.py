"""Runs a rank's loop until the supervisor tells it to stop."""

from contextlib import ExitStack, closing

from moeserve.engine.interface import Copier, Runner
from moeserve.engine.leader import Leader
from moeserve.engine.mailbox import Mailbox
from moeserve.engine.peers import Follower
from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.ipc.child import Child


def take_steps(runner: Runner, child: Child, copier: Copier | None = None) -> None:
    with ExitStack() as held:
        mailbox = held.enter_context(closing(Mailbox(child.wiring.ranks[child.index], child.wiring.network)))
        role: Leader | Follower
        if place := child.index % child.settings.parallel.tensor_parallel_size:
            role = Follower(runner, mailbox, copier, child.wiring.ranks[child.index - place])
        else:
            compiler = GrammarCompiler(child.tokenizer_folder / "tokenizer.json", runner.vocab_size)
            role = Leader(runner, compiler, mailbox, child.settings, child.wiring, copier)
            held.callback(role.close)
        child.ready()
        while not child.dismissed.is_set():
            child.beat()
            role.turn()
