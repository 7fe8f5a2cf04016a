package main

import (
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const (
	unlimited = math.MaxInt64 / 4
	// limit/reserveDivisor is kept free, for memory use that grows between two samples.
	reserveDivisor = 8
)

// container names the files of the cgroup that holds the engine and the proxy.
type container struct {
	limit, usage, stat string
}

func findContainer(root string) container {
	if dir := filepath.Join(root, "memory"); readNumber(dir+"/memory.limit_in_bytes") > 0 {
		return container{dir + "/memory.limit_in_bytes", dir + "/memory.usage_in_bytes", dir + "/memory.stat"}
	}
	return container{root + "/memory.max", root + "/memory.current", root + "/memory.stat"}
}

// memory returns the limit and the free memory. It reads the limit each time, because a pod can be resized.
func (c container) memory() (limit, free int64) {
	limit = readNumber(c.limit)
	if limit <= 0 || limit >= unlimited {
		return unlimited, unlimited
	}
	free = limit - limit/reserveDivisor - readNumber(c.usage)
	// Cached files count as free, because the kernel drops them before it kills a process.
	stat, _ := os.ReadFile(c.stat)
	for line := range strings.Lines(string(stat)) {
		if name, value, _ := strings.Cut(line, " "); name == "active_file" || name == "inactive_file" {
			free += parseNumber(value)
		}
	}
	return limit, free
}

// readNumber returns 0 for a missing file, and for "max".
func readNumber(path string) int64 {
	text, _ := os.ReadFile(path)
	return parseNumber(string(text))
}

func parseNumber(text string) int64 {
	number, _ := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	return number
}
