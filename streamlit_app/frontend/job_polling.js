// Updates the jobs' progress bars in place, and reloads the page once its sign-in has ended.

const POLL_INTERVAL_MS = 1500;
const MIN_RERUN_INTERVAL_MS = 10_000;
let stopPolling = () => {};

export default function ({ data, setTriggerValue }) {
  stopPolling();
  const controller = new AbortController();
  const mountTime = Date.now();
  let rerunTime = 0;

  async function poll() {
    const response = await fetch(data.url, { signal: controller.signal, cache: "no-store" });
    if (response.status === 401) return location.reload();
    const status = await response.json();
    for (const element of document.querySelectorAll("[data-job]")) {
      const bar = status.bars[element.dataset.job];
      if (bar) {
        element.querySelector("span").textContent = bar.label;
        element.querySelector("progress").value = bar.fraction;
      }
    }
    const hasNewCurves = data.curveLength !== null && status.curve_length !== data.curveLength;
    const isStale =
      status.revision !== data.revision ||
      (hasNewCurves && Date.now() - mountTime > MIN_RERUN_INTERVAL_MS);
    // During a run, the browser may not have the values that the script is setting.
    const isIdle = document.querySelector("[data-test-script-state=notRunning]");
    if (isStale && isIdle && Date.now() - rerunTime > MIN_RERUN_INTERVAL_MS) {
      rerunTime = Date.now();
      setTriggerValue("stale", true);
    }
  }

  async function pollUntilStopped() {
    while (data.isPolling && !controller.signal.aborted) {
      await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
      // Streamlit itself reports an unreachable server.
      if (!document.hidden) await poll().catch(() => {});
    }
  }

  pollUntilStopped();
  stopPolling = () => controller.abort();
  return stopPolling;
}
