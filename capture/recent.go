package capture

import (
	"maps"
	"slices"
)

// recent is a map that forgets what has gone unused for long, and so holds at
// most twice its limit.
type recent[K comparable, V any] struct {
	limit      int
	fresh, old map[K]V
	// forget, unless nil, is given the values that are dropped together.
	forget func([]V)
}

func (r *recent[K, V]) get(key K) (V, bool) {
	v, ok := r.fresh[key]
	if !ok && len(r.old) > 0 {
		if v, ok = r.old[key]; ok {
			r.put(key, v)
		}
	}
	return v, ok
}

func (r *recent[K, V]) put(key K, v V) {
	delete(r.old, key)
	if r.fresh == nil || len(r.fresh) >= r.limit {
		dropped := r.old
		r.old, r.fresh = r.fresh, map[K]V{}
		if r.forget != nil {
			r.forget(slices.Collect(maps.Values(dropped)))
		}
	}
	r.fresh[key] = v
}

func (r *recent[K, V]) remove(key K) {
	delete(r.fresh, key)
	delete(r.old, key)
}

// forgetAll drops every value.
func (r *recent[K, V]) forgetAll() {
	all := slices.AppendSeq(slices.Collect(maps.Values(r.old)), maps.Values(r.fresh))
	r.fresh, r.old = nil, nil
	r.forget(all)
}
