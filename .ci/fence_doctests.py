"""For the API pages: Markdown would take a docstring's `>>>` for a quotation."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            fenced = r"```pycon\n\1\n```"
            obj.docstring.value = re.sub(r"(?ms)^(>>> .*?)(?=\n\n|\Z)", fenced, obj.docstring.value)
