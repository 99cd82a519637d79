"""The manual: its code compiles, and its links lead somewhere."""

import re
import subprocess
import unittest

from harness import PATIENCE_S, SOURCE

PAGES = [SOURCE / "README.md", *sorted(SOURCE.glob("docs/*.md"))]
# What a page may leave out.
PRELUDE = "".join(f"#include <{header}>\n" for header in (
    "towline/job.h", "poll.h", "iostream", "memory", "string", "vector"))


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    return {name + (f"-{names[:i].count(name)}" if name in names[:i] else "") for i, name in enumerate(names)}


class Docs(unittest.TestCase):
    def test_the_code_compiles(self):
        source = PRELUDE
        for number, page in enumerate(PAGES):
            text = page.read_text()
            for block in re.finditer(r"^```cpp\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
                line = text.count("\n", 0, block.start(1)) + 1
                source += f'namespace page{number} {{\n#line {line} "{page}"\n{block[1]}}}\n'
        self.assertGreater(source.count("#line"), 5)
        done = subprocess.run(["g++", "-std=c++20", "-Wall", "-Wextra", "-Werror", "-fsyntax-only",
                               f"-I{SOURCE}/include", "-x", "c++", "-"],
                              input=source, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_the_c_code_compiles(self):
        blocks = re.findall(r"^```c\n(.*?)^```", "".join(page.read_text() for page in PAGES), re.MULTILINE | re.DOTALL)
        self.assertTrue(blocks)
        source = "#include <stdio.h>\n#include <towline/towline_c.h>\n" + "".join(blocks)
        done = subprocess.run(["cc", "-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only",
                               f"-I{SOURCE}/include", "-x", "c", "-"],
                              input=source, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_the_links_lead_somewhere(self):
        for page in PAGES:
            prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
            for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
                with self.subTest(page=page.name, link=f"{path}#{anchor}"):
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors_of(target))
