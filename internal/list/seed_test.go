package list

import "flag"

// The properties meet the same cases in every run, unless -rapid.seed gives others.
func init() { _ = flag.Set("rapid.seed", "1") }
