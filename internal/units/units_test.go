package units

import (
	"testing"
	"time"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{
		"0": 0, "64": 64, "64B": 64, "010": 10, "4K": 4096, "4k": 4096, "4KiB": 4096, " 4 kB ": 4096, "4Ki": 4096,
		"1M": 1 << 20, "1.5G": 3 << 29, "7E": 7 << 60,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "K", "-1", "1.5", "0.3K", "4X", "4iB", "1e3", "0x10", "8E", "4K4", "1,024", "4\u212a"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("ParseSize(%q) = %d; want an error", text, got)
		}
	}
}

func TestFormats(t *testing.T) {
	for _, c := range []struct{ got, want string }{
		{Size(0), "0 B"}, {Size(4096), "4 KiB"}, {Size(4097), "4097 B"}, {Size(3 << 29), "1536 MiB"},
		{Bytes(1023), "1023 B"}, {Bytes(3 << 29), "1.50 GiB"}, {Bytes(1<<20 - 1), "1.00 MiB"},
		{Rate(0), "0 B/s"}, {Rate(100 << 20), "100 MiB/s"}, {BitRate(1.25e9), "10.0 Gbit/s"},
		{Count(1.25e6, "msg/s"), "1.25 Mmsg/s"}, {Count(999.7, "msg/s"), "1.00 kmsg/s"},
		{Duration(41500), "41.5 us"}, {Duration(999999), "1.00 ms"}, {Duration(time.Hour), "3600 s"},
	} {
		if c.got != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}

func FuzzParseSize(f *testing.F) {
	for _, seed := range []string{"64", "4KiB", "1.5M"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := ParseSize(text)
		if err != nil {
			return
		}
		if again, err := ParseSize(Size(size)); again != size || err != nil {
			t.Fatalf("%q is %d, written as %q, which is %d, %v", text, size, Size(size), again, err)
		}
	})
}
