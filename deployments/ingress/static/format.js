// Numbers as the page writes them.

const withDigits = (digits) =>
  new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })
    .format;

export const whole = withDigits(0);
const tenths = withDigits(1);
const hundredths = withDigits(2);

export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.01 ? "<1%" : `${whole(share * 100)}%`);
export const rate = (perSecond) => (perSecond > 0 && perSecond < 100 ? tenths : whole)(perSecond);
export const seconds = (time) => `${(time < 10 ? hundredths : tenths)(time)} s`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);
