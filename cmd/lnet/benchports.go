package main

import (
	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/wire"
)

func portReader([]wire.NID) func() []bench.Port { return nil }
