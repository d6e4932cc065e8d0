package selector

import "testing"

func TestH1_H2_HealthyIsNotDownAndAtTheThreshold(t *testing.T) {
	f := newFixture(t, defaults, "1")
	for _, c := range []*NI{&f.local("1").NI, &f.ni("11").NI} {
		equal(t, "initial health", c.Health(), MaxHealth)
		for set, want := range map[int]int{-1: 0, 499: 499, 500: 500, 5000: MaxHealth} {
			c.SetHealth(set)
			equal(t, "health", c.Health(), want)
			equal(t, "Healthy", f.Healthy(c), want >= 500)
			c.SetDown(true)
			equal(t, "Healthy when down", f.Healthy(c), false)
			c.SetDown(false)
		}
	}
}

func TestH3_AnIncidentCostsHealthOnce(t *testing.T) {
	f := newFixture(t, defaults, "1 2")
	for _, incident := range []uint64{7, 8, 7, 8, 7} {
		f.Fail(f.path("1", "11"), ConnectError, incident)
	}
	equal(t, "health", f.ni("11").Health(), 800)
	f.Fail(f.path("2", "11"), ConnectError, 7)
	equal(t, "health after another NI's incident 7", f.ni("11").Health(), 700)

	for i := range uint64(10 * incidentMemory) {
		f.Fail(f.path("1", "12"), PeerFailure, 100+i)
	}
	if l := f.local("1"); len(l.incidents)+len(l.oldIncidents) > 2*incidentMemory {
		t.Errorf("%d incidents are remembered", len(l.incidents)+len(l.oldIncidents))
	}
}

func TestH4_FirstIncidentLeavesAnInterfaceHealthy(t *testing.T) {
	for sensitivity, want := range map[int]int{100: 6, 1000: 2} {
		f := newFixture(t, Config{Sensitivity: sensitivity, Threshold: 500}, "1")
		incidents := 0
		for ; f.Healthy(f.ni("11")); incidents++ {
			f.Fail(f.path("1", "11"), Rejected, 0)
		}
		equal(t, "incidents until unhealthy", incidents, want)
	}
}

func TestH5_OneDeadPeerCannotDisableTheNode(t *testing.T) {
	f := newFixture(t, defaults, "1 2 3@tcp1")
	p := f.pick(&Request{Dst: f.ni("11"), Source: f.local("1")})
	f.Heard(f.local("1"), f.ni("12"))
	f.Fail(p, Timeout, 0)
	equal(t, "health of an NI that heard another peer", f.local("1").Health(), MaxHealth)
	for range 20 {
		f.Heard(f.local("1"), f.ni("12"))
		f.Fail(f.path("1", "11"), Timeout, 0)
		f.Fail(f.path("2", "11"), Timeout, 0)
		f.Fail(f.path("3@tcp1", "11@tcp1"), Timeout, 0)
	}
	equal(t, "health of an NI that keeps hearing", f.local("1").Health(), MaxHealth)
	equal(t, "health of a silent NI", f.local("2").Health(), 0)
	equal(t, "health of a net's only NI", f.local("3@tcp1").Health(), 500)
}

func TestH6_ReceivingRestoresHealth(t *testing.T) {
	f := newFixture(t, defaults, "1")
	l, ni := f.local("1"), f.ni("11")
	l.SetHealth(0)
	ni.SetHealth(0)
	equal(t, "EverHeard", ni.EverHeard(), false)
	for _, want := range []int{500, 600, 700, 800, 900, 1000, 1000} {
		f.Heard(l, ni)
		equal(t, "health", [2]int{l.Health(), ni.Health()}, [2]int{want, want})
	}
	equal(t, "EverHeard", ni.EverHeard(), true)
}

func TestH9_ZeroSensitivityFreezesHealth(t *testing.T) {
	f := newFixture(t, Config{Threshold: 500}, "1")
	ni := f.ni("11")
	ni.SetHealth(300)
	f.Fail(f.path("1", "11"), Unreachable, 0)
	f.Heard(f.local("1"), ni)
	equal(t, "health", ni.Health(), 300)
	f.local("1").SetDown(true)
	f.fails(&Request{Dst: ni}, ErrNoHealthyLocal)
}
