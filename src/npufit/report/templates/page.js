const box = document.getElementById("rows");
const rows = [...box.querySelectorAll(".row")];
let selected = -1;

function select(place) {
  if (!rows[place]) return;
  rows[selected]?.classList.remove("selected");
  selected = place;
  rows[place].classList.add("selected");
  box.scrollTop = rows[place].offsetTop - box.clientHeight / 2;
}

function selectNext(wanted) {
  const later = rows.findIndex((row, place) => place > selected && wanted(row));
  select(later < 0 ? rows.findIndex(wanted) : later);
}

const placeOf = (link) => Number(link.getAttribute("href").slice(2));

document.addEventListener("click", (event) => {
  const { target } = event;
  const link = target.closest("a") ?? (target.closest("summary") ? null : target.closest("article")?.querySelector("a"));
  const state = target.closest("button")?.dataset.state;
  const strip = target.closest("#strip")?.getBoundingClientRect();
  if (link) {
    event.preventDefault();
    select(placeOf(link));
    rows[selected].scrollIntoView({ block: "nearest" });
  } else if (state) {
    selectNext((row) => row.classList.contains(state));
  } else if (strip) {
    select(Math.floor(((event.clientX - strip.left) / strip.width) * rows.length));
  }
});

document.getElementById("find").addEventListener("keydown", ({ key, target }) => {
  if (key === "Enter") selectNext((row) => row.textContent.toLowerCase().includes(target.value.toLowerCase()));
});

const worst = document.querySelector(".finding a");
if (worst) select(placeOf(worst));
