package main

import (
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/ping"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/wire"
)

type seriesJSON struct {
	NID      string       `json:"nid"`
	Name     string       `json:"name,omitempty"`
	Verbs    string       `json:"verbs,omitempty"`
	OK       bool         `json:"ok"`
	Sent     int          `json:"sent"`
	Received int          `json:"received"`
	RTT      *rttJSON     `json:"rtt_us"`
	Error    string       `json:"error"`
	Packets  *packetsJSON `json:"packets,omitempty"`
}

type packetsJSON struct {
	Sent          int64 `json:"sent"`
	Retransmitted int64 `json:"retransmitted"`
}

type rttJSON struct {
	Min float64 `json:"min"`
	P50 float64 `json:"p50"`
	P99 float64 `json:"p99"`
	Max float64 `json:"max"`
}

func seriesToJSON(s *ping.Series) seriesJSON {
	j := seriesJSON{NID: targetName(s.Target), Name: s.Name, Verbs: s.Verbs, OK: s.OK(), Sent: s.Sent, Received: s.Received, Error: lossReason(s)}
	if s.Packets.Packets > 0 {
		j.Packets = &packetsJSON{s.Packets.Packets, s.Packets.Retransmits}
	}
	if us := units.Microseconds; s.OK() {
		j.RTT = &rttJSON{us(s.Fastest), us(s.Percentile(50)), us(s.Percentile(99)), us(s.Slowest)}
	}
	return j
}

type pathJSON struct {
	Local   wire.NID `json:"local_nid"`
	Gateway wire.NID `json:"gateway,omitzero"`
	seriesJSON
}

type pingJSON struct {
	seriesJSON
	Primary   wire.NID   `json:"primary_nid"`
	NIDs      []wire.NID `json:"nids"`
	MultiRail bool       `json:"multi_rail"`
	Paths     []pathJSON `json:"paths,omitempty"`
}

func pingDocument(results []*ping.Result) map[string][]pingJSON {
	list := make([]pingJSON, len(results))
	for i, r := range results {
		j := pingJSON{seriesJSON: seriesToJSON(&r.Series), NIDs: r.NIDs(), MultiRail: r.MultiRail()}
		if len(j.NIDs) > 0 {
			j.Primary = j.NIDs[0]
		}
		for _, path := range r.Paths {
			j.Paths = append(j.Paths, pathJSON{path.Local, path.Gateway, seriesToJSON(path)})
		}
		list[i] = j
	}
	return map[string][]pingJSON{"results": list}
}
