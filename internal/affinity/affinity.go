// Package affinity binds the whole process to some CPUs.
package affinity

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

const maxCPUs = 1024

// ParseCPUs reads a list such as "0-3,8", as taskset and sysfs write them.
func ParseCPUs(list string) ([]int, error) {
	var cpus []int
	for item := range strings.SplitSeq(list, ",") {
		first, last, ranged := strings.Cut(strings.TrimSpace(item), "-")
		if !ranged {
			last = first
		}
		low, lowErr := strconv.Atoi(first)
		high, highErr := strconv.Atoi(last)
		if lowErr != nil || highErr != nil || low > high || high >= maxCPUs {
			return nil, fmt.Errorf("%q is not a list of CPUs; write one like 0-3,8", list)
		}
		for cpu := low; cpu <= high; cpu++ {
			cpus = append(cpus, cpu)
		}
	}
	slices.Sort(cpus)
	return slices.Compact(cpus), nil
}

// CPUsOfNode returns the CPUs of a NUMA node.
func CPUsOfNode(node int) ([]int, error) {
	list, err := os.ReadFile(fmt.Sprintf("/sys/devices/system/node/node%d/cpulist", node))
	if err != nil || strings.TrimSpace(string(list)) == "" {
		return nil, fmt.Errorf("this host has no NUMA node %d with CPUs; lscpu lists its nodes", node)
	}
	return ParseCPUs(string(list))
}
