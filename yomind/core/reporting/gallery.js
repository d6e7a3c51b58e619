// Only one page of cards is in the document at a time, so thousands stay quick to sort and filter.
for (const gallery of document.querySelectorAll(".gallery")) {
  const PAGE = 60;
  const list = gallery.querySelector(".cards");
  const more = gallery.querySelector(".more");
  const control = (name) => gallery.querySelector(`[name=${name}]`).value;
  const cards = [...list.children].map((card) => ({ card, text: card.textContent.toLowerCase() }));
  let chosen = [];

  const extend = () => {
    list.append(...chosen.slice(list.children.length, list.children.length + PAGE));
    more.hidden = list.children.length === chosen.length;
    gallery.querySelector("output").textContent = `${list.children.length} of ${chosen.length} shown`;
  };

  const choose = () => {
    const subject = control("subject");
    const search = control("search").trim().toLowerCase();
    const [key, direction] = control("sort").split(":");
    chosen = cards
      .filter(({ card, text }) => (!subject || card.dataset.subject === subject) && text.includes(search))
      .map(({ card }) => card);
    if (key) {
      const rank = (card) => (Number.isNaN(+card.dataset[key]) ? Number.MAX_VALUE : direction * card.dataset[key]);
      chosen.sort((a, b) => rank(a) - rank(b));
    }
    list.replaceChildren();
    extend();
  };

  for (const select of gallery.querySelectorAll(".controls select")) select.addEventListener("change", choose);
  gallery.querySelector("[name=search]").addEventListener("input", choose);
  more.addEventListener("click", extend);
  choose();
}
