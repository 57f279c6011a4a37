"""What the wheel holds, and the manual's Python examples, links and index of messages."""

import ctypes
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest
import unisono
from ranks import DEADLINE

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLES = [
    pytest.param(code, id=f"{page.name} {number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
]


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_of_the_manual(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    if "torch.distributed" in code:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        run(*launcher, "--nproc-per-node=2", "example.py", cwd=tmp_path)
    else:
        run("unisono", "run", "-n", "3", "--", sys.executable, "example.py", cwd=tmp_path)


def test_the_manual_names_all_that_is_public():
    page = (ROOT / "docs/python.md").read_text()
    classes = unisono.Communicator, unisono.Objects, unisono.Request, unisono.Heap, unisono.Pattern
    names = [*unisono.__all__, *(name for kind in classes for name in dir(kind) if name[0] != "_")]
    assert len(EXAMPLES) >= 4 and [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_manuals_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert len(links) > 100 and broken == []


def product_strings():
    """The string literals of the product's source, without comments and tests."""
    for file in [*ROOT.glob("crates/*/src/**/*.rs"), *ROOT.glob("crates/python/unisono/**/*.py")]:
        if file.stem != "tests" and not {"tests", "chaos", "testkit"} & set(file.relative_to(ROOT).parts):
            code = re.split(r"#\[cfg\(.*\btest\b.*\nmod \w+ \{", file.read_text())[0]
            tokens = re.findall(r"""//[^\n]*|'\\?"'|"((?:[^"\\]|\\.)*)\"""", code, re.DOTALL)
            yield from (re.sub(r"\\\n\s*", "", literal) for literal in tokens)


def test_the_index_holds_only_messages_that_the_source_has():
    _, _, index = (ROOT / "docs/messages.md").read_text().partition("\n## ")
    cells = re.findall(r"^\| (`.*?) \|", index, re.MULTILINE)
    messages = [message for cell in cells for message in re.findall(r"`(.*?)`", cell)]
    source = "\n".join(product_strings())
    stale = [
        message for message in messages if any(part.strip() not in source for part in message.split("…"))
    ]
    assert len(messages) > 100 and stale == []


def test_the_wheel_serves_python_from_3_10_on():
    package = importlib.metadata.distribution("unisono")
    assert "Tag: cp310-abi3-" in package.read_text("WHEEL") and package.version == unisono.__version__
    assert (unisono.PREFIX.parent / "py.typed").exists()


def test_the_wheel_is_manylinux_with_one_libnccl_under_every_name(tmp_path):
    assert "-abi3-manylinux_2_" in importlib.metadata.distribution("unisono").read_text("WHEEL")
    libraries = unisono.PREFIX / "lib"
    assert [file.name for file in libraries.glob("lib?ccl*") if file.stat().st_size > 1 << 17] == [
        "libnccl.so.2"
    ]
    assert ctypes.CDLL(libraries / "librccl.so.1").ncclGetVersion(ctypes.byref(ctypes.c_int())) == 0
    (tmp_path / "main.c").write_text(
        "int ncclGetVersion(int*); int main(void) { int v; return ncclGetVersion(&v); }"
    )
    run("cc", "main.c", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lrccl", cwd=tmp_path)
    run("./a.out", cwd=tmp_path)


def test_the_command_runs_a_benchmark(tmp_path):
    assert "all-reduce" in run("unisono", "bench", "-n", "2", "-b", "8", "-e", "64", cwd=tmp_path)


def test_preload_finds_the_library_and_restores_signals():
    program = (
        "import ctypes; v = ctypes.c_int(); ctypes.CDLL(None).ncclGetVersion(ctypes.byref(v)); print(v.value)"
    )
    assert int(run("unisono", "preload", "--", sys.executable, "-c", program)) > 22000
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert run("unisono", "preload", "--", *ignored) == run(*ignored)


def test_c_programs_build_against_the_prefix(tmp_path):
    source = "#include <nccl.h>\n#include <shmem.h>\n#include <stdio.h>\n"
    source += 'int main(void) { int v; shmem_init(); ncclGetVersion(&v); printf("%d\\n", shmem_n_pes()); shmem_finalize(); }'
    (tmp_path / "main.c").write_text(source)
    run(unisono.PREFIX / "bin/oshcc", "main.c", "-lnccl", cwd=tmp_path)
    assert run(unisono.PREFIX / "bin/oshrun", "-np", "2", "./a.out", cwd=tmp_path).split() == ["2", "2"]
