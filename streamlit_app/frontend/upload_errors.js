// Reports the file chips that show an error, within the element that has `data.className`.

const FAILED_CHIP = "[data-testid=stFileChip][aria-invalid=true]";
const failureByChip = new WeakMap();
const watchers = new Map();

function getFailure(chip) {
  if (!failureByChip.has(chip)) {
    failureByChip.set(chip, {
      id: `${Math.random()}`,
      name: chip.querySelector("[data-testid=stFileChipName]").title,
      reason: chip.querySelector("[role=alert]").textContent.replace(/^(\w*Error: )+/, ""),
    });
  }
  return failureByChip.get(chip);
}

export default function ({ data, key, setStateValue }) {
  const watcher = watchers.get(key) ?? { failures: [] };
  watchers.set(key, watcher);
  watcher.observer?.disconnect();
  watcher.observer = new MutationObserver(() => {
    const area = document.querySelector(`.${data.className}`);
    if (!area) return; // The page has moved on, and needs no rerun.
    const chips = area.querySelectorAll(FAILED_CHIP);
    const earlier = data.isCumulative ? watcher.failures : [];
    const failures = [...new Set([...earlier, ...[...chips].map(getFailure)])];
    if (JSON.stringify(failures) !== JSON.stringify(watcher.failures)) {
      watcher.failures = failures;
      setStateValue("failures", failures);
    }
  });
  watcher.observer.observe(document.body, { childList: true, subtree: true });
  return () => watcher.observer.disconnect();
}
