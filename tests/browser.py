"""Helpers that start the dashboard and drive it in Chromium."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import shifted_clock
from helpers import make_command, wait_until
from playwright.sync_api import expect, sync_playwright

from start import BROWSERS

TIMEOUT_SECONDS = int(os.environ.get("TEST_BROWSER_SECONDS", 60))
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)

_FIND_LOW_CONTRAST_SCRIPT = """minRatio => {
  const context = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
  const paint = (colour, opacity) => {
    context.fillStyle = colour; context.globalAlpha = opacity; context.fillRect(0, 0, 1, 1);
  };
  const getLuminance = () => [0.2126, 0.7152, 0.0722].reduce((sum, weight, channel) => {
    const v = context.getImageData(0, 0, 1, 1).data[channel] / 255;
    return sum + weight * (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
  }, 0.05);
  const failures = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const text = walker.currentNode.data.trim(), element = walker.currentNode.parentElement;
    const isIcon = element.closest('[data-testid=stIconMaterial], [role=img], canvas');
    const isVisible = element.checkVisibility({visibilityProperty: true, opacityProperty: true});
    if (!text || isIcon || !isVisible) continue;
    const ancestors = [], width = element.getBoundingClientRect().width;
    for (let node = element; node; node = node.parentElement) ancestors.unshift(node);
    const styles = ancestors.map(node => getComputedStyle(node));
    paint('white', 1);
    ancestors.forEach((node, index) => {  // A slider's value is a child of its narrower thumb.
      if (node.getBoundingClientRect().width >= width) paint(styles[index].backgroundColor, 1);
    });
    const background = getLuminance();
    const opacity = styles.reduce((product, style) => product * style.opacity, 1);
    paint(styles.at(-1)[element instanceof SVGElement ? 'fill' : 'color'], opacity);
    const ratio = Math.max(background / getLuminance(), getLuminance() / background);
    if (ratio < minRatio) failures.push(`${ratio.toFixed(1)}: ${text.slice(0, 40)}`);
  }
  return failures;
}"""

_FIND_CLIPPED_TEXT_SCRIPT = """area => {
  const failures = [], walker = document.createTreeWalker(area, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const text = walker.currentNode.data.trim(), element = walker.currentNode.parentElement;
    if (!text || !element.checkVisibility({visibilityProperty: true})) continue;
    const range = new Range();
    range.selectNode(walker.currentNode);
    const box = range.getBoundingClientRect();
    for (let node = element; node; node = node.parentElement) {
      const {left, right, width} = node.getBoundingClientRect();
      if (getComputedStyle(node).overflowX === 'visible' || !width) continue;
      if (width <= 1) break;  // Text for screen readers.
      if (box.left < left - 1 || box.right > right + 1) failures.push(text.slice(0, 40));
    }
  }
  return failures;
}"""


def is_listening(host, port):
    with suppress(OSError), socket.create_connection((host, port)):
        return True


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True


@contextmanager
def start_dashboard(*flags, host=None, port=None, **environment):
    """Run `evenhand app` with `flags`, and yield its URL and process. `host` is an IPv6 address."""
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as unused_socket:
            port = unused_socket.getsockname()[1]
    host_flags = ["--host", host] if host else []
    command = make_command("app", "--port", port, "--no-browser", *flags, *host_flags)
    if "TEST_CLOCK_FILE" in environment:
        command[1:3] = [shifted_clock.__file__]
    with subprocess.Popen(command, env=os.environ | environment) as process:
        try:
            wait_until(lambda: is_listening(host or "127.0.0.1", port), TIMEOUT_SECONDS)
            yield f"http://{f'[{host}]' if host else '127.0.0.1'}:{port}", process
        finally:
            process.kill()


@contextmanager
def launch_chromium(camera_file=None):
    """Yield a browser context whose fake camera shows `camera_file`, a JPEG file named *.mjpeg.

    Its pages are separate dashboard sessions, but share the cached scripts.
    """
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    flags += ["--disable-gpu", "--force-prefers-reduced-motion"]  # These reduce CPU use.
    if camera_file:
        flags.append(f"--use-file-for-fake-video-capture={camera_file}")
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=flags)
        yield browser.new_context(viewport={"width": 1400, "height": 1100})


def open_page(browser, url):
    page = browser.new_page()
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.goto(url)
    return page


def wait_until_idle(page):
    page.wait_for_timeout(400)
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")


def click_button(area, name):
    area.get_by_role("button", name=name).first.click()


def select_option(page, label, option, filter_text=""):
    """Select `option`. A long list renders only its first options, and needs `filter_text`."""
    combobox = page.get_by_role("combobox", name=label).first
    combobox.scroll_into_view_if_needed()  # A scroll that ends after the click closes the list.
    wait_until_idle(page)
    combobox.click()
    page.keyboard.type(filter_text)
    page.get_by_role("option", name=option).first.click()
    wait_until_idle(page)
    # A multiselect stays open. On a closed list, Escape would clear the selection.
    if combobox.get_attribute("aria-expanded") == "true":
        page.keyboard.press("Escape")
        wait_until_idle(page)


def click_page_link(page, title):
    wait_until_idle(page)
    page.get_by_role("link", name=title, exact=True).click()


def upload_files(area, content_by_name):
    payloads = [
        {"name": name, "mimeType": "", "buffer": content}
        for name, content in content_by_name.items()
    ]
    area.locator("input[type=file]").first.set_input_files(payloads)


def get_main_area(page):
    return page.get_by_test_id("stMain")


def get_sidebar(page):
    return page.get_by_test_id("stSidebar")


def download_file(page, area, label):
    """Click the button `label` in `area`, and return the name and content of its download."""
    with page.expect_download() as download:
        click_button(area, label)
    return download.value.suggested_filename, download.value.path().read_bytes()


def find_clipped_text(area):
    """Return the visible text in `area` that an ancestor cuts off at its left or right edge."""
    return area.evaluate(_FIND_CLIPPED_TEXT_SCRIPT)


def find_low_contrast_text(page, min_ratio=4.5):
    """Return the visible text whose contrast ratio with its background is under `min_ratio`."""
    return page.evaluate(_FIND_LOW_CONTRAST_SCRIPT, min_ratio)
