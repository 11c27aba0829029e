#include "config/config.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <random>
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/text.h"

namespace gpuslice {
namespace {

using namespace std::literals;

constexpr std::string_view kClean = R"(version: v1
sharing:
  timeSlicing:
    resources:
    - name: nvidia.com/gpu
      replicas: 4
gpuslice:
  mode: overlap
  mps:
    exclusive: true
    idleTimeout: 2m
  stopGrace: 1500ms
  limits:
    everyUser:
      memory: 20G
      slices: 4
    users:
      ada:
        memory: 1.5G
      1001:
)";

Config parse(std::string_view text) { return parse_config(text, "a.yaml"); }
Settings meaning(std::string_view text) { return settings_of(parse(text)); }

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result(text);
  EXPECT_NE(result.find(from), std::string::npos) << from;
  for (std::size_t at = 0; (at = result.find(from, at)) != std::string::npos; at += to.size()) {
    result.replace(at, from.size(), to);
  }
  return result;
}

std::string repeated(std::string_view text, std::size_t count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

template <typename Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), Code::kInvalid);
    return error.what();
  }
  return "no error";
}

void expect_refusal(std::string_view text, std::string_view expected) {
  const std::string error = error_of([&] { parse(text); });
  EXPECT_NE(error.find(expected), std::string::npos) << error;
}

std::string mps_with(std::string_view resources, std::string_view rest = {}) {
  return fmt::format("sharing: {{mps: {{resources: [{}]}}}}\n{}", resources, rest);
}

TEST(Config, ReadsEverySetting) {
  const Config config = parse(kClean);
  EXPECT_EQ(config.mode, Mode::kOverlap);
  EXPECT_TRUE(config.mps.exclusive);
  EXPECT_FALSE(config.mps.multi_user || config.mps.keep_up || config.stop_escapes);
  EXPECT_EQ(config.mps.idle_timeout, 120s);
  EXPECT_EQ(config.stop_grace, 1500ms);
  EXPECT_EQ(config.every_user.memory, 20 * kGiB);
  EXPECT_EQ(config.every_user.slices, 4);
  EXPECT_EQ(config.users.at("ada").memory, 1536 * kMiB);
  EXPECT_FALSE(config.users.at("ada").slices || config.users.at("1001").memory);
  EXPECT_EQ(config.sharing.method, Sharing::Method::kTimeSlicing);
  EXPECT_EQ(config.sharing.replicas, 4);
  EXPECT_FALSE(config.sharing.fail_requests_greater_than_one);
  EXPECT_TRUE(config.warnings.empty());
}

TEST(Config, SayingNothingOrSpellingOutTheDefaultsMeansTheDefaults) {
  for (const char* text : {"", "# later\n", "---\n", "{}", "version: v1", "gpuslice:\n",
                           "sharing: {timeSlicing: {}}", "gpuslice: {mode: auto, stopGrace: 10}",
                           "gpuslice: {limits: {everyUser: {memory: unlimited}}}"}) {
    EXPECT_EQ(meaning(text), settings_of({})) << text;
  }
  EXPECT_EQ(parse("\n").warnings.size(), 1U);
}

TEST(Config, SpellingDoesNotChangeTheMeaning) {
  std::string utf16 = "\xff\xfe";
  for (const char c : kClean) utf16 += std::string{c, '\0'};
  const std::string json = R"({"gpuslice":{"stopGrace":"1.5s","mode":"overlap",
	"limits":{"users":{"1001":null,"ada":{"memory":"1536Mi"}},
		"everyUser":{"slices":4.0,"memory":"20GiB"}},"mps":{"idleTimeout":120,"exclusive":true}},
	"sharing":{"timeSlicing":{"resources":[{"replicas":4,"name":"nvidia.com\/gpu"}]}}})";
  for (const std::string& text : {
           replaced(kClean, "\n", "\r\n"),
           replaced(kClean, "\n", "\r"),
           "\xef\xbb\xbf" + std::string(kClean),
           "\xef\xbb\xbf" + json,
           "\t" + json,
           utf16,
           replaced(kClean, ": ", ":\t"),
           replaced(kClean, " ", "\xc2\xa0"),
           replaced(kClean, "\n", "\t\n\t\n\t# a remark\n"),
           replaced(kClean, "- name: nvidia.com/gpu", "-\tname: gpu"),
           replaced(kClean, "20G", "20\tgb"),
           replaced(kClean, ": 4", ": \"4\""),
           replaced(kClean, ": 4", ": '\t4 '"),
           replaced(kClean, "true", "Yes"),
           replaced(kClean, "timeSlicing", "timeslicing"),
           replaced(replaced(kClean, "replicas: 4", "replicas: &n 4"), "slices: 4", "slices: *n"),
           replaced(kClean, "slices: 4", "<<: [{slices: 4}, {slices: 5, memory: 1G}]"),
           "---\n" + std::string(kClean) + "---\n",
       }) {
    EXPECT_EQ(meaning(text), meaning(kClean)) << text;
  }
}

TEST(Config, EveryChangeOfMeaningChangesTheFingerprint) {
  std::set<std::string> seen{fingerprint(meaning(kClean))};
  for (const auto& [from, to] : std::initializer_list<std::pair<const char*, const char*>>{
           {"replicas: 4", "replicas: 5"},
           {"timeSlicing", "mps"},
           {"    resources", "    renameByDefault: true\n    resources"},
           {"    resources", "    failRequestsGreaterThanOne: true\n    resources"},
           {"overlap", "isolated"},
           {"exclusive: true", "exclusive: false"},
           {"exclusive: true", "multiUser: true"},
           {"exclusive: true", "keepUp: true"},
           {"2m", "120001ms"},
           {"1500ms", "1501ms"},
           {"  limits", "  stopEscapes: true\n  limits"},
           {"20G", "20.000001G"},
           {"slices: 4", "slices: 0"},
           {"ada", "Ada"},
           {"      1001:\n", ""}}) {
    EXPECT_TRUE(seen.insert(fingerprint(meaning(replaced(kClean, from, to)))).second) << to;
  }
  EXPECT_NE(fingerprint({{"ab", "c"}}), fingerprint({{"a", "bc"}}));
}

TEST(Config, DifferencesNameEachKeyAndBothValues) {
  EXPECT_EQ(differences({{"a", "1"}, {"b", "2"}, {"c", "3"}}, {{"a", "1"}, {"b", "4"}, {"d", "5"}}),
            (std::vector<std::string>{"b: 2 is wanted, 4 is in force",
                                      "c: 3 is wanted, nothing is in force",
                                      "d: nothing is wanted, 5 is in force"}));
}

TEST(Config, SharingByMpsHasNvidiasDefaultsAndServesEveryUser) {
  const Config config = parse(
      "sharing: {mps: {renameByDefault: true, resources: [{name: gpu, replicas: 10}]},\n"
      "  timeSlicing: {resources: [{name: gpu, replicas: 3}]}}");
  EXPECT_EQ(config.sharing.method, Sharing::Method::kMps);
  EXPECT_EQ(config.sharing.resource, "nvidia.com/gpu.shared");
  EXPECT_EQ(config.sharing.replicas, 10);
  EXPECT_TRUE(config.sharing.fail_requests_greater_than_one);
  EXPECT_TRUE(config.mps.multi_user && config.mps.keep_up);
  EXPECT_EQ(config.warnings, std::vector<std::string>{"a.yaml line 2: sharing.timeSlicing: it has "
                                                      "no effect beside sharing.mps"});

  const Config isolated =
      parse(mps_with("{name: gpu, replicas: 64}", "gpuslice: {mode: isolated}"));
  EXPECT_FALSE(isolated.mps.multi_user || isolated.mps.keep_up);
}

TEST(Config, NvidiasSettingsThatHaveNoEffectAreNamed) {
  const Config config = parse(R"(version: v1
flags:
  migStrategy: single
  failOnInitError: true
  plugin: {deviceListStrategy: [cdi-cri], deviceIDStrategy: uuid}
  gfd: {sleepInterval: 60s}
imex: {channelIDs: [0]}
sharing:
  timeSlicing:
    resources:
    - {name: nvidia.com/mig-1g.5gb, replicas: 2}
    - {name: nvidia.com/gpu, replicas: 3, devices: [0, 1], rename: other}
)");
  std::vector<std::string> named;
  named.reserve(config.warnings.size());
  for (const std::string& warning : config.warnings) {
    named.push_back(words(warning)[2] + words(warning)[3]);
  }
  EXPECT_EQ(join(named, " "),
            "6:flags.gfd.sleepInterval: 7:imex.channelIDs: "
            "11:sharing.timeSlicing.resources[0].name: "
            "12:sharing.timeSlicing.resources[1].rename: "
            "12:sharing.timeSlicing.resources[1].devices:");
  EXPECT_EQ(config.sharing.replicas, 3);
}

TEST(Config, MigsProfilesAreSharedUnderTheMixedStrategy) {
  const Config config =
      config_of(settings_of(parse("{flags: {migStrategy: mixed}, sharing: {mps: {resources: "
                                  "[{name: mig-1g.5gb, replicas: 2}]}}}")));
  EXPECT_EQ(config.kubernetes.mig_strategy, KubernetesSettings::MigStrategy::kMixed);
  EXPECT_EQ(config.sharing.replicas_by_mig_resource.at("nvidia.com/mig-1g.5gb"), 2);
  EXPECT_EQ(config.sharing.replicas, 1);
  EXPECT_THROW(parse("flags: {migStrategy: both}"), Error);
}

TEST(Config, AFileThatIsStillInItsWrapperMeansTheSame) {
  const std::string file = "{sharing: {mps: {resources: [{name: gpu, replicas: 6}]}}}";
  for (const char* wrapper : {
           "{apiVersion: v1, kind: ConfigMap, metadata: {name: x}, data: {any: 'FILE'}}",
           "kind: ConfigMap\r\ndata:\r\n  other: ''\r\n  default: |-\r\n    FILE\r\n",
           "map: {default: 'FILE', other: x}",
           "config: {name: '', default: b.yaml, map: {default: x, b.yaml: 'FILE'}}\nimage: {}",
           "config: FILE",
           "config: 'FILE'",
           "devicePlugin: {config: {create: true, name: x, default: a, data: {a: 'FILE', b: x}}}",
       }) {
    EXPECT_EQ(meaning(replaced(wrapper, "FILE", file)), meaning(file)) << wrapper;
  }
  expect_refusal("{kind: ConfigMap, data: {a: x, b: y}}", "this ConfigMap has several files: a, b");
  expect_refusal("{kind: ConfigMap}", "this ConfigMap has no file");
  expect_refusal("config: {default: c, map: {a: x}}", "'c' is not among the files");
  expect_refusal("config: {name: theirs}", "Helm values, which only name a ConfigMap");
  expect_refusal("{version: v1, config: x}", "config: there is no such key");
  const std::string error = error_of([] { parse("map:\n  a: |\n    version: v1\n    shared: 1"); });
  EXPECT_TRUE(error.starts_with("a.yaml (a) line 2: shared:")) << error;
}

TEST(Config, NvidiasDeliveryAndReplicasForEachGpuAreReadBack) {
  const Config config = config_of(meaning(R"(
flags:
  nvidiaDriverRoot: /driver
  nvidiaDevRoot: /
  plugin: {deviceListStrategy: "cdi-annotations,cdi-cri", cdiAnnotationPrefix: x.io/, passDeviceSpecs: true}
sharing:
  mps:
    resources: [{name: gpu, devices: 2, replicas: 3}, {name: gpu, devices: ["05"], replicas: 6}]
)"));
  const KubernetesSettings& plugin = config.kubernetes;
  EXPECT_TRUE(plugin.list_as_cdi_annotations && plugin.list_as_cdi_devices &&
              !plugin.list_in_variable);
  EXPECT_EQ(plugin.cdi_annotation_prefix, "x.io/");
  EXPECT_EQ(plugin.device_root, "/");
  EXPECT_EQ(config.sharing.replicas, 1);
  EXPECT_EQ(config.sharing.replicas_by_gpu,
            (std::map<std::string, int>{{"0", 3}, {"1", 3}, {"5", 6}}));

  expect_refusal("flags: {plugin: {deviceListStrategy: cdi}}", "write envvar, volume-mounts, cdi-");
  const auto twice = [](const char* devices) {
    return fmt::format(
        "sharing: {{mps: {{resources: [{{name: gpu, devices: [0], replicas: 2}}, "
        "{{name: gpu, devices: {}, replicas: 3}}]}}}}",
        devices);
  };
  expect_refusal(twice("[1, 0]"), "GPU 0 has another number of replicas");
  expect_refusal(twice("[first]"), "'first' is not a GPU");
}

TEST(Config, GpusOfferedByMemoryHaveOneSpellingAndImplyMps) {
  const auto by_memory = [](std::string_view gpus) {
    return parse(fmt::format("gpuslice: {{kubernetes: {{byMemory: {}}}}}", gpus));
  };
  const std::string digits = "0123abcd-0123-4567-89ab-0123456789ab";
  EXPECT_EQ(settings_of(by_memory("[gpu-" + digits + ", 02, 0]"))["gpuslice.kubernetes.byMemory"],
            "0,2,GPU-" + digits);
  EXPECT_EQ(settings_of(by_memory("[1, ALL]")), settings_of(by_memory("all")));
  EXPECT_TRUE(by_memory("all").mps.multi_user && by_memory("all").mps.keep_up);
  EXPECT_FALSE(by_memory("[]").mps.keep_up || by_memory("none").mps.keep_up);
  // To NVIDIA's users a bare number is a count, so it is not taken for an index.
  for (const char* bad : {"2", "[-1]", "[GPU-0123]", "some"}) EXPECT_THROW(by_memory(bad), Error);
}

TEST(Config, ABadFileNamesItsLineAndKey) {
  const auto with = [](const char* from, const char* to) { return replaced(kClean, from, to); };
  expect_refusal(with("replicas", "replica"),
                 "a.yaml line 6: sharing.timeSlicing.resources[0].replica: there is no such key; "
                 "did you mean replicas?");
  expect_refusal(with("stopGrace", "stop_grace"), "line 12: gpuslice.stop_grace: there is no such");
  expect_refusal(with("sharing", "shraing"), "did you mean sharing?");
  expect_refusal(with("slices", "colour"), "the keys here are memory, slices");
  expect_refusal(with("v1", "v2\nnewKey: 1"), "line 1: version: 'v2' is not a version");
  expect_refusal(with("20G", "20"), "line 15: gpuslice.limits.everyUser.memory: '20' has no unit");
  expect_refusal(with("replicas: 4", "replicas: 1"), "replicas: '1' is not a whole number from 2");
  expect_refusal(with("replicas: 4", "replicas: 2.5"), "'2.5' is not a whole number");
  expect_refusal(with("replicas: 4", "replicas: 010"), "leave out the leading zero");
  expect_refusal(with("replicas: 4", "replicas:"), "line 6: sharing.timeSlicing.resources[0].rep");
  expect_refusal(with("nvidia.com/gpu", "amd.com/gpu"), "'amd.com/gpu' is not a resource's name");
  expect_refusal(with("true", "maybe"), "line 10: gpuslice.mps.exclusive: 'maybe' is not true");
  expect_refusal(with("overlap", "[overlap]"), "line 8: gpuslice.mode: this is not a single value");
  expect_refusal(with("overlap", "mps"), "write auto, overlap or isolated");
  expect_refusal(with("2m", "400d"), "idleTimeout: '400d' is not a year or less");
  expect_refusal(with("1500ms", "1s\n  stopgrace: 2s"), "line 13: gpuslice.stopgrace: it is also");
  expect_refusal(with("ada", "01001"), "line 20: gpuslice.limits.users.1001: this user is listed");
  expect_refusal(with("  mode", "\tmode"), "indent YAML with spaces");
  expect_refusal(with("  stopGrace", "   stopGrace"), "line 12:");
  expect_refusal(with("ada", "ad\xff"), "line 18:");
  expect_refusal(with("gpuslice:", "---\ngpuslice:"), "line 8: a second document");
  expect_refusal("just words", "line 1: 'just words' is not a set of keys");
  expect_refusal("sharing: {mps: {renameByDefault: true}}", "sharing.mps.resources: it is missing");
  expect_refusal(mps_with("{name: gpu, replicas: 49}"), "from 2 to 48");
  expect_refusal(mps_with("{name: gpu, replicas: 2}, {name: gpu, replicas: 3}"), "listed twice");
  expect_refusal(mps_with("{name: gpu, replicas: 2}", "gpuslice: {mps: {multiUser: false}}"),
                 "line 2: gpuslice.mps.multiUser: sharing.mps needs it on");
}

TEST(Config, AHugeDeepOrExplodingFileIsRefused) {
  EXPECT_EQ(meaning(repeated("#", 1 << 20)), settings_of({}));
  expect_refusal(repeated("#", (1 << 20) + 1), "larger than 1 MiB");
  for (const char* opening : {"[", "{a: ", "- ", "? "}) {
    expect_refusal(repeated(opening, 200'000), "nested more than");
  }
  std::string wide = "a0: &a0 [x]\n";
  std::string tall = wide;
  for (int i = 1; i < 30; ++i) {
    wide += fmt::format("a{0}: &a{0} [{1}]\n", i, repeated(fmt::format("*a{},", i - 1), 9));
    tall += fmt::format("a{0}: &a{0} [*a{1}]\n", i, i - 1);
  }
  expect_refusal(wide, "too many values");
  expect_refusal(tall, "nested more than");
  expect_refusal("a: &a " + repeated("x", 500'000) + "\nb: [" + repeated("*a,", 9) + "]",
                 "too many");
  expect_refusal("a: &a [*a]", "*a has no anchor before it");
}

TEST(Config, ADamagedFileIsReadOrRefusedInOnePrintableLine) {
  std::mt19937 random(4);
  constexpr std::string_view kBytes = "\t\n\r :-[]{}&*!|>'\"#%<?,0\xff\x1b\0"sv;
  for (int round = 0; round < 3000; ++round) {
    std::string text(kClean);
    for (unsigned edits = 1 + random() % 3; edits > 0; --edits) {
      text.replace(random() % text.size(), random() % 4, 1, kBytes[random() % kBytes.size()]);
    }
    const std::string error = error_of([&] { parse(text); });
    ASSERT_TRUE(error == "no error" || error.starts_with("a.yaml line ")) << error;
    ASSERT_EQ(error, printable(error));
  }
}

TEST(Config, EverySettingIsReadBackFromWhatTheAgentReports) {
  const Settings everything_changed = meaning(R"(
flags: {plugin: {deviceListStrategy: volume-mounts, deviceIDStrategy: index, sharedDevicesAllocationPolicy: packed}}
sharing: {mps: {renameByDefault: true, resources: [{name: gpu, replicas: 3}]}}
gpuslice:
  mode: isolated
  mps: {multiUser: true, keepUp: true, exclusive: true, idleTimeout: 0s}
  stopGrace: 1ms
  stopEscapes: true
  limits: {everyUser: {memory: 1.0001G, slices: 0}, users: {a: {}, a.slices: {slices: 2}}}
  kubernetes: {byMemory: [0, 2], capTimeSlices: true, mountMpsShm: true}
)");
  for (const auto& [key, usual] : settings_of({}))
    EXPECT_NE(everything_changed.at(key), usual) << key;
  for (const Settings& settings : {everything_changed, meaning(kClean), settings_of({})}) {
    EXPECT_EQ(settings_of(config_of(settings)), settings);
  }
}

TEST(Config, LaterSettingsCountOnlyWhereTheyAreNotTheDefault) {
  const Settings settings = meaning(R"(gpuslice:
  excludeGpus: [1]
  showArguments: yes
  historyRetention: 90d
  limits: {groups: {lab.a: {compute: 150 %, runTime: 2h}, 100: {compute: 50}}}
)");
  const Config config = config_of(settings);
  EXPECT_EQ(settings_of(config), settings);
  EXPECT_TRUE(config.show_arguments && config.excluded_gpus.contains("1"));
  EXPECT_EQ(config.history_retention, std::chrono::days(90));
  EXPECT_EQ(config.groups.at("lab.a").compute, 15'000);
  EXPECT_EQ(config.groups.at("lab.a").run_time, 2h);
  EXPECT_FALSE(meaning("gpuslice: {showArguments: no}").contains("gpuslice.showArguments"));
  EXPECT_EQ(parse("gpuslice: {historyRetention: 730d}").history_retention.count(), 730);
  for (const std::string slip : {"90", "6m", "0"}) {
    EXPECT_NE(error_of([&] { parse("gpuslice: {historyRetention: " + slip + "}"); }), "");
  }
  for (const std::string limit : {"compute: 0.5", "compute: 0", "runTime: 0"}) {
    EXPECT_NE(error_of([&] { parse("gpuslice: {limits: {everyUser: {" + limit + "}}}"); }), "");
  }
}

TEST(Config, TheSettingsOfAnotherReleaseAreReadAsFarAsTheyCanBe) {
  EXPECT_EQ(settings_of(config_of({{"gpuslice.fromTheFuture", "1"}})), settings_of({}));
  for (const char* key :
       {"gpuslice.mode", "gpuslice.stopGrace", "sharing.method", "sharing.replicas"}) {
    const std::string error = error_of([&] { config_of({{key, "novel"}}); });
    EXPECT_TRUE(error.starts_with(fmt::format("the agent's setting {}: ", key))) << error;
  }
}

TEST(Config, OnlyARegularFileIsLoaded) {
  const std::string directory = fmt::format("{}config-{}", testing::TempDir(), getpid());
  make_directory(directory, 0700);
  replace_file(directory + "/good", kClean);
  replace_file(directory + "/huge", repeated("#", 2 << 20));
  ASSERT_EQ(mkfifo((directory + "/pipe").c_str(), 0600), 0);
  ASSERT_EQ(symlink("good", (directory + "/link").c_str()), 0);
  EXPECT_EQ(settings_of(load_config(directory + "/link")), meaning(kClean));
  for (const auto& [name, why] : {std::pair{"/pipe", "not a regular file"},
                                  {"/.", "not a regular file"},
                                  {"/huge", "larger than 1 MiB"},
                                  {"/absent", "No such file"}}) {
    const std::string path = directory + name;
    EXPECT_NE(error_of([&] { load_config(path); }).find(why), std::string::npos) << name;
  }
  remove_tree(directory);
}

TEST(Config, TheManualsExamplesAreValidAndItListsEverySetting) {
  const std::string manual = read_file(MANUAL).value_or("");
  int examples = 0;
  for (std::size_t at = 0; (at = manual.find("```yaml\n", at)) != std::string::npos; ++examples) {
    at += 8;
    EXPECT_TRUE(parse(manual.substr(at, manual.find("```", at) - at)).warnings.empty());
  }
  EXPECT_GE(examples, 2);
  for (const auto& [key, value] : settings_of({})) {
    if (!key.starts_with("gpuslice.")) continue;
    EXPECT_NE(manual.find(fmt::format("`{}`", key.substr(9))), std::string::npos) << key;
  }
}

}  // namespace
}  // namespace gpuslice
