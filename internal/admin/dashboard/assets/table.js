// A card's table, a page at a time.

import { html, onButton, render } from './dom.js';
import { whole } from './format.js';

export class Table {
  #root; #pageRows; #cells;
  #items = [];
  #page = 0;

  /** cells returns the contents of each of an item's cells. Only the page on show is ever built. */
  constructor(root, pageRows, cells) {
    this.#root = root;
    this.#pageRows = pageRows;
    this.#cells = cells;
    const turner = (value, label) => html('button', { type: 'button', value }, label);
    const pager = html('div', { class: 'pager' }, html('span'), turner(-1, 'Previous'), turner(1, 'Next'));
    root.append(html('p', { class: 'empty' }), pager);
    onButton(pager, (button) => {
      this.#page += Number(button.value);
      this.#draw();
    });
  }

  /** Shows the items, or the message if there are none. */
  show(items, emptyMessage) {
    this.#items = items;
    render(this.#root.querySelector('.empty'), emptyMessage);
    this.#draw();
  }

  rewind() {
    this.#page = 0;
  }

  #draw() {
    const find = (selector) => this.#root.querySelector(selector);
    const count = this.#items.length;
    const lastPage = Math.max(Math.ceil(count / this.#pageRows) - 1, 0);
    this.#page = Math.min(Math.max(this.#page, 0), lastPage);
    const first = this.#page * this.#pageRows;
    const shown = this.#items.slice(first, first + this.#pageRows);

    // On a narrow screen the heads are hidden, and each cell shows its own label.
    const heads = this.#root.querySelectorAll('th');
    render(find('tbody'), shown.map((item) =>
      html('tr', {}, this.#cells(item).map((cell, i) => html('td', { class: heads[i].className || undefined, 'data-label': heads[i].textContent }, cell)))));
    find('table').hidden = count === 0;
    find('.empty').hidden = count > 0;
    find('.pager').hidden = lastPage === 0;
    render(find('.pager span'), `${whole(first + 1)}–${whole(first + shown.length)} of ${whole(count)}`);
    // A disabled button would lose the keyboard's focus.
    find('.pager [value="-1"]').ariaDisabled = this.#page === 0;
    find('.pager [value="1"]').ariaDisabled = this.#page === lastPage;
  }
}
