// Shows the cases that hold every word typed and have the chosen status.
const form = document.getElementById("filter");
const rows = Array.from(document.querySelectorAll("#cases tbody tr"), (row) => ({
  row,
  text: `${row.dataset.group} ${row.textContent}`.toLowerCase(),
}));

function filter() {
  const words = form.elements.words.value.toLowerCase().split(/\s+/);
  const status = form.elements.status.value;
  let shown = 0;
  for (const { row, text } of rows) {
    row.hidden = (status !== "" && row.dataset.status !== status) || !words.every((word) => text.includes(word));
    shown += row.hidden ? 0 : 1;
  }
  form.elements.shown.value = `${shown} of ${rows.length}`;
}

// A link that ends in #words opens the page already filtered.
form.elements.words.value = new URLSearchParams(`words=${location.hash.slice(1)}`).get("words");
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
filter();
