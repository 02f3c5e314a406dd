// Numbers and lists as text.

const NAMES_LISTED = 3;

export function number(value, digits = 5) {
  if (value === null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e15)) return Number(value.toPrecision(digits)).toExponential();
  const wholeDigits = Math.trunc(size).toString().length;
  return value.toLocaleString("en-US", { maximumSignificantDigits: Math.max(digits, wholeDigits) });
}

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function listed(names) {
  const more = names.length - NAMES_LISTED;
  return names.slice(0, NAMES_LISTED).join(", ") + (more > 0 ? ` and ${more} more` : "");
}

export const seedName = (run) => run.name.slice(run.group.length + 1);
