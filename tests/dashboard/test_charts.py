"""The charts in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from sendoff.core.counters import QueueCounters
from sendoff.monitoring import timeseries
from tests.dashboard.fixtures import create_failing_task, extract_text, record_history

DAY = 86400


def get_throughput_chart(page):
    chart = page.get_by_role("figure").filter(has_text="Throughput")
    return chart.locator("li.completed"), chart.get_by_role("img")


@pytest.mark.stores("memory")
def test_chart_is_read_by_keyboard_and_by_pointer(page, app, clock):
    record_history(app, clock, [10, 50, 30])
    page.reload()
    legend, svg = get_throughput_chart(page)
    expect(legend).to_have_text("completed 3")
    svg.press("ArrowLeft")
    svg.press("ArrowLeft")
    expect(legend).to_have_text("completed 5")
    svg.hover(position={"x": 5, "y": 20})
    expect(legend).to_have_text("completed 1")


@pytest.mark.stores("memory")
def test_axis_of_a_low_rate_is_not_rounded_to_zero(client, app, clock):
    record_history(app, clock, [0] * 50 + [1])
    assert "completed 0.0019 failed 0 0.002 0.001 0" in extract_text(client.get("?range=24h"))


@pytest.mark.stores("sqlite", "postgres")
def test_day_and_month_charts_cover_their_whole_range(clock, page, app):
    create_failing_task(app).using(delay=100 * DAY).enqueue("later")
    store = app._producer.store
    clock.advance(-1)  # Each report then arrives in the last second of the period that it covers.
    # 31 days at 2 jobs a second, and then a day at 7.
    for interval, rate in [(DAY, 2)] * 31 + [(600, 7)] * 144:
        clock.advance(interval)
        timeseries.submit_counters(store, {"default": QueueCounters(completions=rate * interval)})
        timeseries.run_rollup(store, 0)
    clock.advance(1)
    page.reload()
    for name, expected_labels in {"24h": ["7"] * 144, "30d": ["2"] * 29 + ["7"]}.items():
        page.get_by_role("link", name=name).click()
        expect(page.get_by_role("link", name=name)).to_have_attribute("aria-current", "true")
        legend, svg = get_throughput_chart(page)
        assert json.loads(legend.get_attribute("data-labels")) == expected_labels
        line = svg.locator(".completed .line")
        assert line.get_attribute("d").count("M") == 1
        assert line.bounding_box()["width"] > 0.95 * svg.bounding_box()["width"]
        svg.hover(position={"x": 1, "y": 20})
        expect(legend).to_have_text(f"completed {expected_labels[0]}")
