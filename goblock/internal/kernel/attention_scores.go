package kernel

import "math"

// capScores applies the soft cap to b.scores, and then adds any mask.
func (j *attentionJob[T]) capScores(b *queryBlock[T], key, keys int) {
	for i := range keys {
		scores := b.scores.row(i, b.count)
		for query, score := range scores {
			tanh := math.Tanh(float64(score / j.Cap))
			if scores[query] = j.Cap * T(tanh); b.slopes.Data != nil {
				b.slopes.row(i, b.count)[query] = T(1 - tanh*tanh)
			}
		}
	}
	if b.mask.Data != nil {
		j.Add(keys, b.count, b.scores, b.scores, b.mask.At(key, 0), Matrix[T]{}, 0)
	}
}

// distances returns the part of an array shaped as ByDistance that belongs to one key and b's queries.
func (j *attentionJob[T]) distances(all []T, b *queryBlock[T], key int) Matrix[T] {
	return Repeated(all[b.head*(j.Queries+j.Keys-1)+b.first-key+j.Keys-1:])
}

// addDistances adds to b.scores what depends on how far a key is from a query. Most keys that a window hides were
// never scored, and only those at its edges are left.
func (j *attentionJob[T]) addDistances(b *queryBlock[T], key, keys int) {
	for i := range keys {
		row := b.scores.At(i, 0)
		if j.ByDistance != nil {
			j.Add(1, b.count, row, row, j.distances(j.ByDistance, b, key+i), Matrix[T]{}, 0)
		}
		if same := key + i - (j.Keys - j.Queries + b.first); j.Window > 0 { // the query at the key's own position
			fill(row.Data[:min(max(same-j.Window+1, 0), b.count)], T(math.Inf(-1)))
			fill(row.Data[min(max(same+j.Window, 0), b.count):b.count], T(math.Inf(-1)))
		}
	}
}
