// Find the words that two transcripts share. Case and punctuation do not count as differences.

const NEAR_SECONDS = 2;

const plain = (word) => word.toLowerCase().replace(/[^\p{L}\p{M}\p{N}]/gu, "") || word;

// Return the pairs of positions of a longest common subsequence (Hunt and Szymanski, 1977).
// Words with times match only if they are near each other, which keeps hours of speech quick.
export function matches(first, second) {
  const positions = new Map();
  second.forEach(({ word }, position) => {
    if (!positions.has(plain(word))) positions.set(plain(word), []);
    positions.get(plain(word)).unshift(position);
  });
  const chains = []; // For each length, the last link of the chain that ends earliest.
  first.forEach(({ word, start }, position) => {
    for (const other of positions.get(plain(word)) ?? []) {
      if (Math.abs(second[other].start - start) > NEAR_SECONDS) continue;
      let length = chains.length;
      while (length && chains[length - 1].pair[1] >= other) length--;
      if (chains[length]?.pair[1] !== other) chains[length] = { pair: [position, other], before: chains[length - 1] };
    }
  });
  const pairs = [];
  for (let link = chains.at(-1); link; link = link.before) pairs.push(link.pair);
  return pairs.reverse();
}
