"""The server's settings: parsed once, frozen, and handed to every process.

Each field of each section is a flag of `moeserve serve`, under vLLM's name where vLLM has one.
"""

from moeserve.config.api import ApiSettings, ChatSettings, Limits
from moeserve.config.kv import KvSettings
from moeserve.config.media import MediaSettings
from moeserve.config.model import ModelSettings
from moeserve.config.parallel import ParallelSettings
from moeserve.config.runner import CacheSettings, RunnerSettings
from moeserve.config.scheduler import SchedulerSettings
from moeserve.config.section import Section
from moeserve.config.supervisor import LogSettings, SupervisorSettings


class Settings(Section, frozen=True):
    model: ModelSettings = ModelSettings()
    runner: RunnerSettings = RunnerSettings()
    cache: CacheSettings = CacheSettings()
    kv: KvSettings = KvSettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    parallel: ParallelSettings = ParallelSettings()
    api: ApiSettings = ApiSettings()
    chat: ChatSettings = ChatSettings()
    limits: Limits = Limits()
    media: MediaSettings = MediaSettings()
    supervisor: SupervisorSettings = SupervisorSettings()
    logs: LogSettings = LogSettings()
