from html.parser import HTMLParser

import pytest

from opscope.render.cells import visible
from tests.support.reports import HOSTILE_NAMES, report_with_text_everywhere, table_of


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_no_text_changes_the_markup(name):
    hostile = Parsed(report_with_text_everywhere(name)._repr_html_())
    assert hostile.tags == Parsed(report_with_text_everywhere("plain")._repr_html_()).tags
    assert visible(name) in hostile.texts


def test_a_table_displays_and_converts():
    table = table_of(["a", "b", "c"], default_limit=2)
    assert [tag for tag, _ in Parsed(table._repr_html_()).tags].count("tr") == 3
    assert table.to_pandas().to_dict("records") == table.rows
    assert table.to_polars().to_dicts() == table.rows
