"""The docs' tables of settings, made from the schema. Running this module rewrites them."""

import itertools

from halfstep.engine.config.defaults import default_values, shown
from halfstep.engine.config.fields import CONFIGS
from halfstep.engine.config.keys import SETTINGS

PAGE = CONFIGS.parent / "docs" / "reference" / "settings.md"
_START, _END = "<!-- made by python -m halfstep.engine.config.reference -->\n", "<!-- end -->\n"


def with_tables(page: str) -> str:
    defaults = default_values()
    lines = []
    for section, keys in itertools.groupby(SETTINGS, lambda key: key.partition(".")[0] if "." in key else "The rest"):
        lines += ["", f"### {section}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        lines += [f"| `{key}` | {shown(defaults[key])} | {SETTINGS[key].help} |" for key in keys]
    return page[: page.index(_START)] + _START + "\n".join(lines) + "\n\n" + page[page.index(_END) :]


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
