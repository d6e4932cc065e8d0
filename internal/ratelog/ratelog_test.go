package ratelog

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestFloodIsCutAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		log := New(slog.New(slog.NewTextHandler(&out, nil)))
		for i := range 100 {
			log.With("peer", i).Warn("flood")
		}
		log.Warn("rare")
		time.Sleep(Window)
		log.WithGroup("g").Warn("flood")
		if text := out.String(); strings.Count(text, "flood") != Burst+1 || !strings.Contains(text, "rare") || !strings.Contains(text, "suppressed=90") {
			t.Errorf("the log is:\n%s", text)
		}

		out.Reset()
		for i := range 10 * maxTexts {
			log.Warn(fmt.Sprint("text ", i))
		}
		if lines := strings.Count(out.String(), "\n"); lines > maxTexts+Burst {
			t.Errorf("%d lines of ever new texts", lines)
		}
	})
	if New(nil).Enabled(t.Context(), slog.LevelError) {
		t.Error("a nil logger logs")
	}
}
