package vmtest

import (
	"regexp"
	"slices"
	"strings"
	"testing"
)

// damage matches a crash, a failed assertion, a report of the slab or page
// allocator, and Lustre's report of a leak.
const damage = `LBUG|ASSERTION|BUG[: ]|Oops|WARNING:|general protection|pagealloc:|memory leaked`

var (
	harmed   = regexp.MustCompile(damage)
	alarming = regexp.MustCompile(`LNetError|` + damage)
)

// ownDamage matches what a release does to itself, whoever its peer is.
var ownDamage = map[Release][]string{
	// o2iblnd counts down a peer's connections after it has freed the peer (LU-18213).
	"2.16.1": {`BUG kmalloc-192 .*: (Poison overwritten|Slab disabled)`},
}

// CheckLog fails the test if the kernel has logged an LNetError or any damage
// since the last check, apart from lines that match an expected pattern.
func (k *Kernel) CheckLog(t testing.TB, expected ...string) {
	t.Helper()
	k.checkLog(t, alarming, expected)
}

// CheckUnharmed is CheckLog for a kernel that has lost a peer, and so may log errors.
func (k *Kernel) CheckUnharmed(t testing.TB, expected ...string) {
	t.Helper()
	k.checkLog(t, harmed, expected)
}

func (k *Kernel) checkLog(t testing.TB, bad *regexp.Regexp, expected []string) {
	t.Helper()
	log := k.KernelLog(t)
	if strings.Contains(log, "@o2ib") {
		expected = slices.Concat(expected, ownDamage[k.Release])
	}
	for line := range strings.Lines(log[min(k.checked, len(log)):]) {
		matches := func(pattern string) bool { return regexp.MustCompile(pattern).MatchString(line) }
		if bad.MatchString(line) && !slices.ContainsFunc(expected, matches) {
			t.Errorf("%s (Lustre %s) logged: %s", k.Name, k.Release, strings.TrimSpace(line))
		}
	}
	k.checked = len(log)
}
