"""The docs' tables of settings, made from the schema. Running this module rewrites them."""

import itertools
from typing import Any

from halfstep.engine.config.cli import load_config
from halfstep.engine.config.fields import CONFIGS
from halfstep.engine.config.keys import SETTINGS, flatten

PAGE = CONFIGS.parent / "docs" / "configuration.md"
_START, _END = "<!-- made by python -m halfstep.engine.config.reference -->\n", "<!-- end -->\n"


def with_tables(page: str) -> str:
    defaults = flatten(load_config(["data=imagenet"], check=False))
    lines = []
    for section, keys in itertools.groupby(SETTINGS, lambda key: key.partition(".")[0] if "." in key else "The rest"):
        lines += ["", f"### {section}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        lines += [f"| `{key}` | {_shown(defaults[key])} | {SETTINGS[key].help} |" for key in keys]
    return page[: page.index(_START)] + _START + "\n".join(lines) + "\n\n" + page[page.index(_END) :]


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_shown, value))}]"
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.4g}"
    return "" if value is None else str(value).lower()


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
