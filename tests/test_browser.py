"""End-to-end tests of the dashboard in Chromium."""

import csv
import io
import os
import re
import shutil
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import onnx
import psutil
import pytest
from browser import (
    TIMEOUT_SECONDS,
    click_button,
    click_page_link,
    download_file,
    find_clipped_text,
    find_low_contrast_text,
    get_main_area,
    get_sidebar,
    has_ipv6,
    launch_chromium,
    open_page,
    select_option,
    start_dashboard,
    upload_files,
    wait_until_idle,
)
from helpers import (
    draw_two_faces,
    encode_image,
    load_portrait,
    read_csv,
    wait_until,
    write_csv,
    write_noise,
)
from pages import create_finished_run
from PIL import Image, ImageOps
from playwright.sync_api import expect
from reverse_proxy import start_proxy

from trainer.data.dataset import DataConfig
from trainer.data.sources import uploads
from trainer.models.config import TrainConfig
from trainer.runs import jobs, store
from trainer.runs.access import AccessPolicy
from trainer.utils import files, limits, paths
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import CurvePoint

MARKDOWN_CLASS_NAME = "![x](http://127.0.0.1:9/x.png) www.example.com :red[a] <b>$1$"
VIEWPORTS = [(1440, 900), (1280, 720), (1024, 768), (390, 664)]
FAIL_UPLOAD_SCRIPT = """name => {
  const send = XMLHttpRequest.prototype.send;
  XMLHttpRequest.prototype.send = function (body) {
    const fails = body instanceof FormData && [...body.values()].some(f => f.name.endsWith(name));
    fails ? this.dispatchEvent(new ProgressEvent('error')) : send.call(this, body);
  };
}"""
OPEN_WEBSOCKET_SCRIPT = """url => new Promise(resolve => {
  const socket = new WebSocket(`${url.replace('http', 'ws')}/_stcore/stream`);
  socket.onopen = () => resolve(true);
  socket.onerror = () => resolve(false);
})"""


@pytest.fixture(scope="module")
def module_browser(tmp_path_factory):
    camera_file = tmp_path_factory.mktemp("camera") / "group.mjpeg"
    frame = ImageOps.fit(draw_two_faces().crop((120, 0, 780, 370)), (1280, 720))
    camera_file.write_bytes(encode_image(frame, "JPEG"))
    with launch_chromium(camera_file) as browser:
        yield browser


@pytest.fixture
def browser(module_browser):
    yield module_browser
    for page in module_browser.pages:  # An open page keeps using the CPU.
        page.close()
    module_browser.clear_cookies()


@pytest.fixture(scope="module")
def server_home(converted_backbone, tmp_path_factory):
    home = tmp_path_factory.mktemp("server-home")
    (home / "backbones").mkdir()
    os.link(converted_backbone, home / "backbones" / converted_backbone.name)
    return home


@pytest.fixture(scope="module")
def server(server_home):
    """The URL and process of the module's dashboard."""
    with start_dashboard(EVENHAND_HOME=str(server_home)) as url_and_process:
        yield url_and_process


@pytest.fixture
def home(server_home, monkeypatch):
    """The server's home, emptied after each test."""
    monkeypatch.setenv("EVENHAND_HOME", str(server_home))
    yield server_home
    for run in store.list_runs():
        with suppress(EvenhandError):  # A run that the test created has no worker to stop.
            jobs.cancel(run)
    for directory in set(server_home.iterdir()) - {server_home / "backbones"}:
        files.delete_directory(directory)


@pytest.fixture
def url(server, home):
    return server[0]


def test_uploaded_images_are_classified_and_stay_in_the_session(browser, url, server, home):
    page = open_page(browser, url)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    main = get_main_area(page)
    expect(main.locator(".st-key-answer-active-pd h3")).to_have_text("Smiling")
    expect(main).to_contain_text(re.compile("Running on the (CPU|CUDA)"))
    process = psutil.Process(server[1].pid)
    listeners = [entry for entry in process.net_connections() if entry.status == "LISTEN"]
    assert {entry.laddr.ip for entry in listeners} == {"127.0.0.1"}

    upload_files(main, {"two.jpg": encode_image(draw_two_faces(), "JPEG"), "broken.jpg": b"text"})
    expect(main).to_contain_text("This image has 2 faces")
    click_button(main, "Face 2")
    wait_until_idle(page)
    swapped = main.locator(".st-key-swapped")
    neutral_value = swapped.get_by_test_id("stMetricValue").inner_text()
    main.get_by_role("slider").first.press("End")
    expect(swapped).to_contain_text("points from neutral")
    assert swapped.get_by_test_id("stMetricValue").inner_text() != neutral_value
    main.get_by_text("Use the camera").click()
    page.wait_for_function("document.querySelector('video')?.readyState > 2")
    click_button(page, "Take Photo")
    expect(main).to_contain_text(re.compile("camera.*as the models see it.*has 2 faces", re.S))
    # For the sample image, vanilla predicts "Not smiling".
    expect(main.locator(".st-key-answer-vanilla h3")).to_have_text("Smiling")
    main.get_by_text("Use the camera").click()
    upload_files(main, {"wall.png": encode_image(Image.new("RGB", (300, 200), "grey"))})
    expect(main).to_contain_text("No face was found")
    expect(main.locator(".st-key-answer-vanilla")).to_have_count(0)

    large_file = encode_image(load_portrait().resize((1000, 1000)), "BMP")  # Over the 1 MB spool.
    initial_write_count = count_written_bytes(process)
    upload_files(main, {"large.bmp": large_file})
    expect(main).to_contain_text("large.bmp, as the models see it")
    assert count_written_bytes(process) - initial_write_count < len(large_file) / 10
    assert list_external_requests(requests, url) == []

    other_session = get_main_area(open_page(browser, url))
    expect(other_session).to_contain_text("Sample: a drawing of an older man")
    expect(other_session).not_to_contain_text("Clear images")
    assert {path.name for path in home.iterdir()} == {"backbones"}


def test_try_fits_every_screen_and_its_batch_lists_failed_uploads(browser, url, tmp_path):
    page = open_page(browser, f"{url}/?task=cars")
    main = get_main_area(page)
    expect(main).to_contain_text("Running on the")
    expect(get_sidebar(page).get_by_role("combobox")).to_have_count(3)
    image, rows = main.locator(".st-key-prediction img"), main.locator(".model-row")
    for _ in iter_viewports(page):
        for element in (image, rows.last.locator("h3")):
            expect(element).to_be_in_viewport(ratio=1)
        box, row_box = image.bounding_box(), rows.first.bounding_box()
        assert box["x"] + box["width"] <= row_box["x"] or box["y"] + box["height"] <= row_box["y"]

    car = Image.open(paths.SHIPPED_MODELS / "cars" / "sample.png")
    car.save(tmp_path / "<i>car.png")
    ImageOps.mirror(car).save(tmp_path / "mirrored.png")
    write_noise(tmp_path / "lost.png", 0)
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2 * limits.MAX_IMAGE_BYTES)  # A sparse file, which the browser never reads.
    fail_uploads(page, "lost.png")
    main.locator("input[type=file]").set_input_files(sorted(tmp_path.glob("*.png")))
    expect(main.locator(".image-table tbody tr")).to_have_count(4)
    expect(main).to_contain_text("Not uploaded: 'huge.png', 'lost.png'")
    main.locator(".image-table").get_by_text("mirrored.png").click()
    expect(main).to_contain_text("mirrored.png, as the models see it")
    main.get_by_role("button", name="<i>car.png").press("Enter")
    expect(main).to_contain_text("<i>car.png, as the models see it")
    main.get_by_role("button", name="Vanilla").click()
    expect(main.locator(".image-table tbody tr").first).to_contain_text("huge.png")
    name, content = download_file(page, main, "Download predictions")
    notes = {
        row["file"]: row["note"] for row in csv.DictReader(io.StringIO(content.decode("utf-8-sig")))
    }
    assert (name, len(notes)) == ("cars-predictions.csv", 4)
    assert re.match(r"Not uploaded\. File must be .* or smaller", notes["huge.png"])
    assert notes["lost.png"].startswith("Not uploaded.")

    for title in ("Try", "Fairness"):
        if title == "Fairness":
            click_page_link(page, title)
            main.get_by_role("tab", name="Bias gaps").click()  # Its charts are the narrowest.
            expect(main.get_by_test_id("stVegaLiteChart")).to_have_count(2)
            expect(main.locator(".role-legend").first).to_contain_text("Echo PD")
        for theme in ("dark", "light"):
            page.emulate_media(color_scheme=theme)
            assert_sufficient_contrast(page, theme)
        for _ in iter_viewports(page):
            assert_no_failures(lambda: find_clipped_text(main))


def iter_viewports(page):
    """Resize `page` to each of `VIEWPORTS`, and afterwards back to the first."""
    for width, height in VIEWPORTS:
        page.set_viewport_size({"width": width, "height": height})
        yield
    page.set_viewport_size(dict(zip(("width", "height"), VIEWPORTS[0], strict=True)))


def fail_uploads(page, file_name):
    """Make the upload of `file_name` fail with a network error."""
    page.evaluate(FAIL_UPLOAD_SCRIPT, file_name)


def assert_no_failures(find_failures):
    """Check the result of `find_failures`, allowing time for transitions and redraws to end."""
    with suppress(AssertionError):
        wait_until(lambda: not find_failures(), 10)
    assert find_failures() == []


def assert_sufficient_contrast(page, theme):
    expect(page.get_by_test_id("stApp")).to_have_css("color-scheme", theme)
    expect(page.get_by_test_id("stSkeleton")).to_have_count(0)
    assert_no_failures(lambda: find_low_contrast_text(page))


def count_written_bytes(process):
    """Return the bytes that `process` has written to files. Only Linux counts them."""
    return process.io_counters().write_chars if sys.platform == "linux" else 0


def list_external_requests(requests, url):
    return [request for request in requests if not request.startswith((url, "data:", "blob:"))]


def test_an_uploaded_zip_trains_and_its_models_are_usable(browser, url, home, shapes, tmp_path):
    # A class name that is Markdown must be shown verbatim, and must cause no request.
    data = shutil.copytree(shapes.parent, tmp_path / "data", ignore=shutil.ignore_patterns("*sv"))
    rows = [
        [MARKDOWN_CLASS_NAME if cell == "disc" else cell for cell in row]
        for row in read_csv(shapes)
    ]
    write_csv(data / "shapes.csv", rows)
    archive = Path(shutil.make_archive(tmp_path / "shapes", "zip", data))
    page = open_page(browser, f"{url}/results")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    main, sidebar = get_main_area(page), get_sidebar(page)
    select_option(page, "Data", "Upload a zip")
    upload_files(sidebar, {"shapes.zip": archive.read_bytes()})
    click_button(sidebar, "Use 1 uploaded file")
    expect(sidebar).to_contain_text("144 images")
    sidebar.get_by_text("More options").click()
    select_option(page, "Biases", "colour")
    for title in ("Echoes", "Echo PD"):  # These would run the slow shortcut search.
        click_button(sidebar, f"Remove {title}")
        wait_until_idle(page)
    page.keyboard.press("Tab")
    sidebar.get_by_text("Settings").click()
    sidebar.get_by_role("spinbutton", name="Image size").fill("42")
    page.keyboard.press("Enter")
    for setting, value in {"epochs": "1", "edit_weight": "0"}.items():  # Pairs need a search too.
        select_option(page, "Change", setting, filter_text=setting)
        sidebar.get_by_role("spinbutton", name=setting.split("_")[-1]).fill(value)
        page.keyboard.press("Enter")
    wait_until_idle(page)
    other_run = store.create_run(TrainConfig(data="demo"))
    click_button(sidebar, "Review and train")
    expect(page.get_by_role("dialog")).to_contain_text("96 train, 16 val, 32 test")
    files.delete_directory(other_run.directory)
    expect(sidebar).to_contain_text("may have been deleted")
    expect(page.get_by_role("dialog")).to_contain_text("at 42 px")
    wait_until_idle(page)
    click_button(page, "Start training")
    expect(page.get_by_role("dialog")).to_have_count(0)
    wait_until(lambda: not jobs.list_active_jobs(), 3 * TIMEOUT_SECONDS)
    click_button(page, "Use the new models")

    expect(main).to_contain_text("What shortcuts does this data offer?")
    click_page_link(page, "Try")
    expect(main).to_contain_text("Sample: one of the test images")
    wait_until_idle(page)
    card_text = main.locator(".st-key-answer-active-pd").inner_text()
    assert MARKDOWN_CLASS_NAME in card_text.replace("\u2060", "")
    click_page_link(page, "Fairness")
    expect(main).to_contain_text("32 test images")
    main.get_by_role("tab", name="The skew behind it").click()
    expect(main).to_contain_text("of the training images are in the coloured groups")
    main.get_by_role("tab", name="Bias gaps").click()
    main.get_by_text("Show how much the proxies carry").click()
    expect(main.get_by_test_id("stVegaLiteChart")).to_have_count(4)
    with page.expect_download() as download:
        click_button(main.locator(".st-key-headline-active-pd"), "Download ONNX")
    graph = onnx.load(download.value.path(), "protobuf").graph
    assert "intervention" in [tensor.name for tensor in graph.initializer]
    expect(main.locator("a[href*='example.com']")).to_have_count(0)
    assert list_external_requests(requests, url) == []

    click_page_link(page, "Runs")
    expect(main.get_by_test_id("stVegaLiteChart")).to_have_count(2)
    for label in ("Delete run", "Delete data set"):
        click_button(main, label)
        click_button(page, "Yes, delete")
        expect(main.get_by_role("button", name=label)).to_have_count(0)
    assert not [*home.glob("runs/2*"), *home.glob("uploads/*")]


def test_a_directory_is_queued_and_another_session_cancels_its_job(browser, url, tmp_path):
    for index in range(20):
        write_noise(tmp_path / "pets" / ("cat", "dog")[index % 2] / f"{index // 2}.png", index)
    page = open_page(browser, f"{url}/runs")
    sidebar = get_sidebar(page)
    select_option(page, "Data", "Upload a directory")
    write_noise(tmp_path / "pets" / "dog" / "lost.png", 20)
    fail_uploads(page, "lost.png")
    sidebar.locator("input[type=file]").set_input_files(tmp_path / "pets")
    click_button(page, "Use 20 uploaded files")
    expect(sidebar).to_contain_text(
        re.compile("Not uploaded: 'pets/dog/lost.png'.*20 images", re.S)
    )
    click_button(page, "Review and train")
    expect(page.get_by_role("dialog")).to_contain_text("'cat', 'dog'")
    blocking_run = store.create_run(TrainConfig(data="demo"))
    click_button(page, "Start training")
    expect(sidebar.get_by_text("Queued")).to_have_count(2)
    page.close()

    page = open_page(browser, f"{url}/runs")
    expect(get_sidebar(page).get_by_text("Queued")).to_have_count(2)
    get_sidebar(page).locator("[class*=cancel][class*=pets] button").click()
    expect(get_main_area(page).get_by_role("button", name="Carry on")).to_be_visible()
    expect(get_sidebar(page)).to_contain_text("was cancelled")
    expect(page.get_by_test_id("stAlertContentError")).to_have_count(0)
    (run,) = set(store.list_runs()) - {blocking_run}
    assert (run.read_state().status, run.get_process()) == ("cancelled", None)


def test_a_live_job_causes_no_rerun_and_disturbs_neither_form_nor_downloads(browser, url):
    point = CurvePoint(method="vanilla", variant="", epoch=1, loss=0.25, worst_group=0.5)
    create_finished_run(data="demo", name="pets").write_state(
        store.RunState(status="done", curves=[point])
    )
    run = store.create_run(TrainConfig(data="demo", name="live"))
    page = open_page(browser, "about:blank")
    sent_frames = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda _: sent_frames.append(1)))
    page.goto(f"{url}/runs")
    main, sidebar = get_main_area(page), get_sidebar(page)
    expect(main).to_contain_text("“live” is queued")
    run.write_state(store.RunState(status="running", stage="Embedding", total=9))
    expect(main).to_contain_text("“live” is training")

    select_option(page, "Target", "colour")
    expect(sidebar).to_contain_text("Biases: background. Methods: Vanilla, Echoes, Active PD,")
    frame_count = len(sent_frames)
    run.write_state(
        store.RunState(status="running", stage="<b>Fit", done=3, total=9, seconds_left=6)
    )
    expect(page.get_by_text("<b>Fit: 3 of 9, 6 s left")).to_have_count(2)
    assert len(sent_frames) == frame_count

    name, content = download_file(page, main, "Download data")
    assert (name, b"0.25" in content) == ("pets-training-loss.csv", True)
    run.write_state(store.RunState(status="done"))
    expect(sidebar).to_contain_text(re.compile("“live” has finished.*Biases: background", re.S))


def test_back_and_reload_restore_the_task_the_tab_and_the_group(browser, url):
    page = open_page(browser, url)
    page.set_viewport_size({"width": 1400, "height": 700})
    main, dialog = get_main_area(page), page.get_by_role("dialog")
    select_option(page, "Task", "cars")
    click_page_link(page, "Fairness")
    points = main.get_by_test_id("stVegaLiteChart").first.locator(".mark-symbol.role-mark path")
    for _ in range(2):  # A second click on the same point reopens the dialog.
        expect(dialog).to_have_count(0)
        wait_until_idle(page)
        points.nth(16).click()
        heading = dialog.get_by_text("Urban car · Country scene · Country object")
        expect(heading).to_be_in_viewport()
        assert page.url == f"{url}/fairness?task=cars&group=4&of=vanilla"
        page.keyboard.press("Escape")
        expect(page).to_have_url(f"{url}/fairness?task=cars")
    main.get_by_role("tab", name="The skew behind it").click()
    expect(page).to_have_url(re.compile("tab=the-skew"))
    page.reload()
    expect(main).to_contain_text("in the coloured groups")
    select_option(page, "Task", "blond")
    expect(main).to_contain_text("Blond hair · Male")
    page.go_back()
    expect(main).to_contain_text(re.compile("in the coloured groups.*a road sign", re.S))
    expect(page.get_by_role("combobox", name="Task")).to_have_value("cars")
    page.go_back()
    page.go_back()
    expect(dialog).to_contain_text("Urban car · Country scene")
    page.evaluate("history.go(-5)")
    expect(main).to_contain_text("whether a person is smiling")


def test_group_errors_come_first_and_a_stale_fragment_reports_a_deletion(
    shapes, shape_models, browser, url
):
    model = shape_models["vanilla"]
    options = {"target": "shape", "biases": ("background", "colour"), "name": "brief"}
    run = create_finished_run([model], data=str(shapes), **options)
    groups = model.card.metrics.groups
    worst_index = min(range(len(groups)), key=lambda index: groups[index].accuracy)
    page = open_page(browser, f"{url}/fairness?task={run.name}&group={worst_index}&of=vanilla")
    main = get_main_area(page)
    first_caption = page.locator(".st-key-group-images figcaption").first
    expect(first_caption).to_contain_text("✗")
    expect(first_caption).to_be_in_viewport()
    page.keyboard.press("Escape")

    click_page_link(page, "Export")
    expect(main).to_contain_text("Download report")
    wait_until_idle(page)
    assert page.url.startswith(f"{url}/export?task={run.name}")
    jobs.delete(run)
    main.get_by_text("Prepare the table").click()  # This reruns only the toggle's fragment.
    expect(main).to_contain_text("The run “brief” was deleted")


def test_a_confirmation_deletes_only_its_item_which_can_be_restored(browser, url):
    for name in ("first", "second"):
        create_finished_run(data="demo", name=name)
        uploads.save_upload([(f"{name}.txt", io.BytesIO(b"a"))])
    page = open_page(browser, f"{url}/runs")
    main = get_main_area(page)
    for label, list_names in (
        ("Delete run", lambda: [run.title for run in store.list_runs()]),
        ("Delete data set", uploads.list_uploads),
    ):
        deleted_name, kept_name = list_names()
        expect(main.get_by_role("button", name=label)).to_have_count(2)
        wait_until_idle(page)
        click_button(main, label)
        expect(page.get_by_role("dialog")).to_contain_text(deleted_name)
        wait_until_idle(page)
        box = page.get_by_role("button", name="Yes, delete").bounding_box()
        for _ in range(2):
            page.mouse.dblclick(box["x"] + 9, box["y"] + 9)
            wait_until_idle(page)
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert list_names() == [kept_name]
        click_button(main, "Restore")
        expect(main).not_to_contain_text("Recently deleted")
        assert list_names() == [deleted_name, kept_name]


def test_a_shared_app_behind_a_proxy_requires_a_live_sign_in(browser, url, home, shapes, tmp_path):
    token, clock_file = "a token for this test", tmp_path / "days"
    files.write_text(clock_file, "0")
    options = {"EVENHAND_TOKEN": token, "TEST_CLOCK_FILE": str(clock_file)}
    options["host"] = "::1" if has_ipv6() else None
    jobs.delete(create_finished_run(data="demo", name="old run"))
    with start_proxy(url) as proxy_url:
        page = open_page(browser, f"{proxy_url}/")
        expect(page.get_by_role("alert")).to_contain_text("through a proxy, and sign-in is off")
    main, token_input = get_main_area(page), page.get_by_label("Access token")

    def sign_in(attempt=token):
        token_input.fill(attempt)
        click_button(page, "Sign in")

    with ExitStack() as stack:
        server_url, process = stack.enter_context(
            start_dashboard("--data-root", shapes.parent, **options)
        )
        proxy_url = stack.enter_context(start_proxy(server_url))
        page.goto(requested_url := f"{proxy_url}/runs?task=cars")
        expect(page.get_by_text("the value that EVENHAND_TOKEN had")).to_be_visible()
        assert page.request.put(f"{server_url}/_stcore/upload_file/a/b", data=b"x").status == 401
        assert page.request.get(f"{server_url}/_evenhand/jobs").status == 401
        sign_in("wrong")
        expect(page.get_by_text("That is not the token")).to_be_visible()
        sign_in()
        expect(main).to_contain_text("old run: 7 d left")
        assert page.url == requested_url

        files.write_text(clock_file, "6.9")
        select_option(page, "Data", "A path on this machine")
        for path, expected in (
            (shapes.parent / "..", "only under the directories"),
            (shapes, "144 images"),
        ):
            page.get_by_role("textbox", name="Table, directory or zip").fill(str(path))
            page.keyboard.press("Enter")
            expect(get_sidebar(page)).to_contain_text(expected)
        select_option(page, "Data", "Upload a zip")
        upload_files(get_sidebar(page), {"a.csv": b"a"})
        expect(get_sidebar(page)).to_contain_text("Use 1 uploaded file")
        assert files.compute_directory_size(home / "trash")

        # With no click, the open tab returns to the form. Any page then erases the expired trash.
        files.write_text(clock_file, "7.1")
        expect(token_input).to_be_visible()
        page.goto(f"{proxy_url}/export?task=cars")
        sign_in()
        assert b"InferenceSession" in download_file(page, main, "Download script")[1]
        assert not files.compute_directory_size(home / "trash")

        process.kill()
        process.wait()
        stack.enter_context(start_dashboard(port=urlsplit(server_url).port, **options))
        sign_in()
        expect(main).to_contain_text("Download script")
        cookies = page.context.cookies()
        click_button(page, "Sign out")
        expect(token_input).to_be_visible()
        page.context.add_cookies(cookies)
        assert page.evaluate("async () => (await fetch('.')).status") == 401
        assert page.evaluate(OPEN_WEBSOCKET_SCRIPT, proxy_url) is False


@pytest.mark.parametrize("address", [None, "0.0.0.0", "::", "192.0.2.7"])
def test_a_public_address_without_a_token_denies_all_access(address, tmp_path):
    policy = AccessPolicy(address, "", [tmp_path])
    assert (policy.needs_login, policy.accepts_token("")) == (True, False)
    with pytest.raises(EvenhandError, match="needs an access token"):
        policy.require_usable_token()
    with pytest.raises(EvenhandError, match="wider access"):
        policy.require_allowed(DataConfig(data=str(tmp_path / "labels.csv")))
