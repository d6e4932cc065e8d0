// Package ratelog limits a logger, so that a peer cannot flood the log.
package ratelog

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// Each message text passes Burst times a Window. The first one after that says
// how many were held back.
const (
	Burst  = 10
	Window = 10 * time.Second

	maxTexts = 256 // further texts share one allowance
)

// New returns a logger that limits l. For nil it returns one that discards.
func New(l *slog.Logger) *slog.Logger {
	if l == nil {
		return slog.New(slog.DiscardHandler)
	}
	return slog.New(handler{l.Handler(), &limiter{texts: make(map[string]*allowance)}})
}

type handler struct {
	slog.Handler
	limiter *limiter
}

func (h handler) Handle(ctx context.Context, r slog.Record) error {
	suppressed, pass := h.limiter.admit(r.Message, r.Time)
	if !pass {
		return nil
	}
	if suppressed > 0 {
		r = r.Clone()
		r.AddAttrs(slog.Int("suppressed", suppressed))
	}
	return h.Handler.Handle(ctx, r)
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{h.Handler.WithAttrs(attrs), h.limiter}
}

func (h handler) WithGroup(name string) slog.Handler {
	return handler{h.Handler.WithGroup(name), h.limiter}
}

type limiter struct {
	mu    sync.Mutex
	texts map[string]*allowance
	other allowance
}

type allowance struct {
	since time.Time
	seen  int
}

func (l *limiter) admit(text string, now time.Time) (suppressed int, pass bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.texts[text]
	if a == nil {
		if a = &l.other; len(l.texts) < maxTexts {
			a = new(allowance)
			l.texts[text] = a
		}
	}
	if now.Sub(a.since) >= Window {
		suppressed = max(0, a.seen-Burst)
		*a = allowance{since: now}
	}
	a.seen++
	return suppressed, a.seen <= Burst
}
