"""Follows the Dockerfile in a bare Debian under chroot, for machines that have no container engine."""

import os
import re
import shlex
import shutil
import ssl
from pathlib import Path
from string import Template

from tests.deploy.tools import DEPLOY, program, run
from tests.support.server import ROOT

DOCKERFILE = DEPLOY / "Dockerfile"
SUITES = {"debian:12-slim": "bookworm"}
BASE_ENVIRONMENT = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
METADATA = ("USER", "WORKDIR", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT")


def instructions():
    text = re.sub(r"(?m)^\s*#.*\n", "", DOCKERFILE.read_text()).replace("\\\n", "")
    return [tuple(line.split(maxsplit=1)) for line in text.splitlines() if line.strip()]


def _assignments(text, known):
    pairs = (word.split("=", 1) for word in shlex.split(text))
    return {name: Template(value).substitute(known) for name, value in pairs}


def final_environment():
    environment = dict(BASE_ENVIRONMENT)
    for verb, text in instructions():
        if verb == "ENV":
            environment |= _assignments(text, environment)
    return environment


def build(root, build_arguments):
    environment, mounts = _pip_settings()
    environment |= BASE_ENVIRONMENT
    for verb, text in instructions():
        if verb == "FROM":
            run("unshare", "--mount", program("debootstrap"), "--variant=minbase", SUITES[text], root)
            shutil.copy("/etc/hosts", root / "etc/hosts")
        elif verb == "ENV":
            environment |= _assignments(text, environment)
        elif verb == "ARG":
            environment |= _assignments(text, environment) | build_arguments
        elif verb == "COPY":
            source, target = text.split()
            assert source == "."
            _copy_context(root / target.lstrip("/"))
        elif verb == "RUN":
            enter(root, text, environment, mounts)
        else:
            assert verb in METADATA, f"{verb} is not followed here"


def enter(root, script, environment, mounts, *, user="0:0", sealed=False):
    """`mounts` maps paths inside to paths outside. Sealed is a read-only root and no network."""
    steps = []
    for inside, outside in mounts.items():
        target = root / inside.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        if Path(outside).is_dir():
            target.mkdir(exist_ok=True)
        else:
            target.touch()
        steps.append(["mount", "--bind", outside, target])
    steps += [
        ["mount", "-t", "proc", "proc", root / "proc"],
        ["mount", "-t", "sysfs", "-r", "sys", root / "sys"],
    ]
    if sealed:
        steps = [
            ["mount", "--bind", "-o", "ro", root, root],
            *steps,
            *(["mount", "-t", "tmpfs", "-o", "noexec", "tmp", root / path] for path in ("tmp", "dev/shm")),
            [program("ip"), "link", "set", "lo", "up"],
        ]
    variables = [f"{name}={value}" for name, value in environment.items()]
    steps.append(["exec", "chroot", f"--userspec={user}", root, "env", "-i", *variables, "sh", "-c", script])
    spaces = ["--mount", "--pid", "--fork", "--kill-child", *(["--net"] if sealed else [])]
    return run("unshare", *spaces, "sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps))


def _pip_settings():
    """This machine's way to packages: pip's variables, its certificates and its folder of wheels."""
    environment = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    mounts = {path: path for path in environment.get("PIP_FIND_LINKS", "").split() if path.startswith("/")}
    mounts["/run/certificates"] = environment.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    return environment | {"PIP_CERT": "/run/certificates"}, mounts


def _copy_context(target):
    target.mkdir()
    for name in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, target / name)
