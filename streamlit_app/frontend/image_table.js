// A sortable table whose cells wrap, and whose rows are selected by a click anywhere or by keyboard.

const collator = new Intl.Collator(undefined, { numeric: true });

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

export default function ({ data, parentElement, setStateValue }) {
  const source = JSON.stringify([data.titles, data.rows]);
  const oldFrame = parentElement.querySelector(".image-table");
  if (oldFrame?.source === source) return; // Keeps the scroll position, order and focus.
  oldFrame?.remove();

  const frame = appendElement(parentElement, "div", { className: "image-table", source });
  const table = appendElement(frame, "table");
  const body = table.createTBody();
  const rows = data.rows.map(({ thumbnail, name, note, cells }, index) => {
    const row = body.insertRow();
    const header = appendElement(row, "th", { scope: "row" });
    const button = appendElement(header, "button");
    if (thumbnail) appendElement(button, "img", { src: thumbnail, alt: "" });
    const label = appendElement(button, "span", { textContent: name });
    appendElement(label, "small", { textContent: note });
    for (const text of cells) row.insertCell().textContent = text;
    row.onclick = () => {
      selectRow(index);
      setStateValue("selected", index);
      document.querySelector(".st-key-result").scrollIntoView({ block: "nearest" });
    };
    return row;
  });

  function selectRow(selectedIndex) {
    rows.forEach((row, index) => (row.ariaCurrent = index === selectedIndex ? "true" : null));
  }

  const headerRow = table.createTHead().insertRow();
  data.titles.forEach((title, column) => {
    const header = appendElement(headerRow, "th", { scope: "col" });
    appendElement(header, "button", { textContent: title }).onclick = () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      for (const cell of headerRow.cells) cell.ariaSort = null;
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      const getText = (row) => row.cells[column].textContent;
      body.append(...rows.toSorted((a, b) => sign * collator.compare(getText(a), getText(b))));
    };
  });
  selectRow(data.selected);
}
