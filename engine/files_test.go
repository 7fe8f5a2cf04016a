package main

import (
	"os"
	"path/filepath"
	"testing"
)

const (
	lockFile = "tka-profiles/1a2b/AB/ABCD"
	selfFile = "profile-data/1a2b/netmap-cache/73656c66"
)

func writeFile(dir, path, content string) {
	os.MkdirAll(filepath.Dir(filepath.Join(dir, path)), 0o700)
	os.WriteFile(filepath.Join(dir, path), []byte(content), 0o600)
}

func TestFilesAreSavedInTheStateAndAPeerChangeCausesNoWrite(t *testing.T) {
	var state map[string][]byte
	writes := 0
	here := savedFiles{dir: t.TempDir(), store: newStore(nil, func(now map[string][]byte) { state, writes = now, writes+1 })}
	if here.startSaving()(); writes != 0 {
		t.Fatal("a device with no such files wrote its state")
	}
	peerFile := filepath.Join(filepath.Dir(selfFile), peerFilePrefix+"31")
	for _, path := range []string{lockFile, selfFile, peerFile, "tailscaled.log.conf"} {
		writeFile(here.dir, path, path)
	}
	here.startSaving()()

	there := savedFiles{dir: t.TempDir(), store: newStore(state, nil)}
	if err := there.restore(); err != nil {
		t.Fatal(err)
	}
	for path, moves := range map[string]bool{lockFile: true, selfFile: true, peerFile: true, "tailscaled.log.conf": false} {
		if content, _ := os.ReadFile(filepath.Join(there.dir, path)); (string(content) == path) != moves {
			t.Errorf("%s has %q", path, content)
		}
	}

	if writeFile(here.dir, peerFile, "another endpoint"); here.save(mapArchive, false) {
		t.Error("a change in a peer was saved at once")
	}
	if os.Remove(filepath.Join(here.dir, peerFile)); !here.save(mapArchive, false) {
		t.Error("a peer's removal was not saved")
	}
}

func TestADamagedArchiveLeavesNoFile(t *testing.T) {
	source := t.TempDir()
	writeFile(source, lockFile, "keys")
	writeFile(source, "outside", "text")
	whole := must(pack(source, []string{lockFile}))
	for name, packed := range map[string][]byte{
		"truncated":      whole[:len(whole)-4],
		"not an archive": []byte("text"),
		"path traversal": must(pack(filepath.Join(source, "tka-profiles"), []string{"../outside"})),
	} {
		parent := t.TempDir()
		files := savedFiles{dir: filepath.Join(parent, "device"), store: newStore(map[string][]byte{string(lockArchive.key): packed}, nil)}
		err := files.restore()
		if left, _, _ := list(parent, "*"); err == nil || len(left) > 0 {
			t.Errorf("%s: got %v, and the files %v", name, err, left)
		}
	}
}
